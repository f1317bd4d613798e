{{- if .Values.rollout.waitForGreen }}
# A StatefulSet restarts its first pod without asking, so this stops an upgrade from starting on an unwell cluster.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "tabletd.name" . }}-wait-green
  labels: {{- include "tabletd.labels" (list . "wait-green") | nindent 4 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{- include "tabletd.selector" (list . "wait-green") | nindent 8 }}
    spec:
      {{- include "tabletd.podSecurity" . | nindent 6 }}
      restartPolicy: Never
      nodeSelector: {{ toJson .Values.coordinator.nodeSelector }}
      tolerations: {{ toJson .Values.coordinator.tolerations }}
      containers:
        - name: tabletd
          {{- include "tabletd.container" . | nindent 10 }}
          command: [tabletd, status, --wait-green, {{ quote .Values.rollout.preUpgradeTimeout }}]
          env:
            - {name: TABLETD_ENDPOINT, value: {{ include "tabletd.addresses" (list . "coordinator") | quote }}}
            {{- with .Values.auth.secret }}
            - {name: TABLETD_USER, value: {{ quote $.Values.auth.gateUser }}}
            - name: TABLETD_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: gate-password}}
            {{- end }}
            {{- if .Values.tls.secret }}
            - {name: TABLETD_CA, value: /etc/tabletd/tls/ca.crt}
            {{- end }}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 128Mi}
      {{- with .Values.tls.secret }}
          volumeMounts:
            - {name: tls, mountPath: /etc/tabletd/tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: {{ quote . }}
            items: [{key: ca.crt, path: ca.crt}]
      {{- end }}
{{- end }}
