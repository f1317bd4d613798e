{{- range $step, $job := dict "upgrade" "wait-green" "rollback" "may-roll-back" }}
---
# A StatefulSet restarts its last pod, or removes one, without asking.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "tabletd.name" $ }}-{{ $job }}
  labels: {{- include "tabletd.labels" (list $ $job) | nindent 4 }}
  annotations:
    helm.sh/hook: pre-{{ $step }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{- include "tabletd.selector" (list $ $job) | nindent 8 }}
    spec:
      {{- include "tabletd.podSecurity" $ | nindent 6 }}
      restartPolicy: Never
      nodeSelector: {{ toJson $.Values.coordinator.nodeSelector }}
      tolerations: {{ toJson $.Values.coordinator.tolerations }}
      containers:
        - name: tabletd
          {{- include "tabletd.container" $ | nindent 10 }}
          # The script is given whole, since the ConfigMap is still that of the revision before.
          command:
            - sh
            - -c
            - {{ $.Files.Get "files/gate.sh" | quote }}
            - gate.sh
            - {{ $step }}
            - {{ int $.Values.server.replicas | quote }}
            - {{ int $.Values.coordinator.replicas | quote }}
          env:
            - {name: TABLETD_ENDPOINT, value: {{ include "tabletd.addresses" (list $ "coordinator") | quote }}}
            - {name: GATE_PATIENCE, value: {{ ternary $.Values.rollout.preUpgradeTimeout "" $.Values.rollout.waitForGreen | quote }}}
            {{- with $.Values.auth.secret }}
            - {name: TABLETD_USER, value: {{ quote $.Values.auth.gateUser }}}
            - name: TABLETD_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: gate-password}}
            {{- end }}
            {{- if $.Values.tls.secret }}
            - {name: TABLETD_CA, value: /etc/tabletd/tls/ca.crt}
            {{- end }}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 128Mi}
      {{- with $.Values.tls.secret }}
          volumeMounts:
            - {name: tls, mountPath: /etc/tabletd/tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: {{ quote . }}
            items: [{key: ca.crt, path: ca.crt}]
      {{- end }}
{{- end }}
