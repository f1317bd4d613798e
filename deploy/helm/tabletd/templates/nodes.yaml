{{- if eq (empty .Values.remote.url) (empty .Values.remote.claim) }}
{{- fail "set one of remote.url (s3://BUCKET/PREFIX) and remote.claim (a ReadWriteMany claim)" }}
{{- end }}
{{- if eq (empty .Values.auth.secret) (not .Values.insecure) }}
{{- fail "set either auth.secret or, to run without logins, insecure=true" }}
{{- end }}
{{- $name := include "tabletd.name" . }}
{{- $auth := .Values.auth.secret }}
{{- $tls := .Values.tls.secret }}
{{- $flussIsOpen := or (not $tls) .Values.tls.allowPlaintextFluss }}
{{- $coordinators := include "tabletd.addresses" (list . "coordinator") }}
{{- /* `helm upgrade --reuse-values` leaves out the values that the chart before did not have. */}}
{{- $outside := .Values.flussOutside | default dict }}
{{- $stopSeconds := ternary (dig "stopTimeoutSeconds" 240 .Values.rollout) 0 .Values.rollout.waitForGreen | int }}
{{- $scripts := (.Files.Glob "files/*.sh").AsConfig }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-scripts
  labels: {{- include "tabletd.labels" (list . "scripts") | nindent 4 }}
data: {{- $scripts | nindent 2 }}

{{- range $role := list "coordinator" "server" }}
{{- $own := get $.Values $role }}
{{- $at := list $ $role }}
{{- $grpc := include "tabletd.port" $at | int }}
{{- $http := add $grpc 1 }}
{{- $fluss := add $grpc 3 }}
{{- $address := printf "$(POD_NAME).%s:%d" (include "tabletd.domain" $at) $grpc }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "tabletd.labels" $at | nindent 4 }}
spec:
  clusterIP: None
  # Readiness waits for green, which needs the nodes to find each other first.
  publishNotReadyAddresses: true
  selector: {{- include "tabletd.selector" $at | nindent 4 }}
  ports:
    - {name: grpc, port: {{ $grpc }}}
    - {name: http, port: {{ $http }}}
    {{- if $flussIsOpen }}
    - {name: fluss, port: {{ $fluss }}}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "tabletd.labels" $at | nindent 4 }}
spec:
  maxUnavailable: {{ $own.maxUnavailable }}
  selector:
    matchLabels: {{- include "tabletd.selector" $at | nindent 6 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "tabletd.labels" $at | nindent 4 }}
spec:
  serviceName: {{ $name }}-{{ $role }}
  replicas: {{ $own.replicas }}
  # On a cold start, the first pod cannot be ready without the others. Updates still go one pod at a time.
  podManagementPolicy: Parallel
  # Without a partition, a pod that is deleted in mid-rollout comes back on the old revision.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {partition: 0}}
  selector:
    matchLabels: {{- include "tabletd.selector" $at | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tabletd.selector" $at | nindent 8 }}
      annotations:
        checksum/scripts: {{ sha256sum $scripts | quote }}
        {{- with $own.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "tabletd.podSecurity" $ | nindent 6 }}
      {{- with include "tabletd.serviceAccount" $ }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add $.Values.terminationGracePeriodSeconds $stopSeconds }}
      nodeSelector: {{ toJson $own.nodeSelector }}
      tolerations: {{ toJson $own.tolerations }}
      {{- if $own.affinity }}
      affinity: {{ toJson $own.affinity }}
      {{- else }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "tabletd.selector" $at | nindent 20 }}
      {{- end }}
      containers:
        - name: tabletd
          {{- include "tabletd.container" $ | nindent 10 }}
          command: [sh, /etc/tabletd/scripts/start.sh]
          args:
            - {{ $role }}
            # Not the volume's root, which may hold lost+found.
            - --dir=/data/node
            - {{ printf "--remote=%s" ($.Values.remote.url | default "/remote") | quote }}
            - --listen=0.0.0.0:{{ $grpc }}
            - --http-listen=0.0.0.0:{{ $http }}
            - --fluss-listen={{ if $flussIsOpen }}0.0.0.0{{ else }}127.0.0.1{{ end }}:{{ $fluss }}
            - --advertise={{ $address }}
            {{- if eq $role "server" }}
            - --coordinator={{ $coordinators }}
            {{- else }}
            - --bootstrap
            - --join={{ $coordinators }}
            - --set=controller.quorum.auto.join.enable=true
            {{- end }}
            - {{ if $auth }}--users=/etc/tabletd/auth/users{{ else }}--insecure{{ end }}
            {{- if $tls }}
            - --set=tls.cert=/etc/tabletd/tls/tls.crt
            - --set=tls.key=/etc/tabletd/tls/tls.key
            - --set=tls.ca=/etc/tabletd/tls/ca.crt
            {{- end }}
            {{- range $key, $value := mergeOverwrite (deepCopy $.Values.settings) $own.settings }}
            - {{ printf "--set=%s=%s" $key (include "tabletd.text" $value) | quote }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            # For the gate, and for `kubectl exec`.
            - {name: TABLETD_ENDPOINT, value: {{ quote $address }}}
            {{- if $tls }}
            - {name: TABLETD_CA, value: /etc/tabletd/tls/ca.crt}
            # Variables, because an image that lacks a setting ignores its variable but refuses its flag.
            {{- with $.Values.tls.nodeNames }}
            - {name: TABLETD_TLS_NODE_NAMES, value: {{ join "," . | quote }}}
            {{- end }}
            {{- if $flussIsOpen }}
            - {name: TABLETD_TLS_ALLOW_PLAINTEXT_FLUSS, value: "true"}
            {{- end }}
            {{- end }}
            {{- if and (eq $role "server") $outside.host }}
            - {name: OUTSIDE_HOST, value: {{ quote $outside.host }}}
            - {name: OUTSIDE_FIRST_PORT, value: {{ $outside.firstPort | default 30123 | int | quote }}}
            {{- end }}
            - {name: GATE_HTTP, value: "127.0.0.1:{{ $http }}"}
            - {name: GATE_PASSED, value: /tmp/gate-passed}
            - {name: GATE_PATIENCE, value: {{ $stopSeconds }}s}
            {{- if $auth }}
            - {name: GATE_USER, value: {{ quote $.Values.auth.gateUser }}}
            - {name: GATE_PASSWORD_FILE, value: /etc/tabletd/auth/gate-password}
            {{- if not $tls }}
            - name: TABLETD_NODE_SECRET
              valueFrom: {secretKeyRef: {name: {{ quote $auth }}, key: node-secret}}
            {{- end }}
            {{- end }}
            {{- with $.Values.remote.secret }}
            - name: TABLETD_S3_ACCESS_KEY
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: access-key}}
            - name: TABLETD_S3_SECRET_KEY
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: secret-key}}
            {{- end }}
            {{- with $own.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: grpc, containerPort: {{ $grpc }}}
            - {name: http, containerPort: {{ $http }}}
            {{- if $flussIsOpen }}
            - {name: fluss, containerPort: {{ $fluss }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ if $tls }}HTTPS{{ else }}HTTP{{ end }}}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ if $tls }}HTTPS{{ else }}HTTP{{ end }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            exec:
              {{- if $.Values.rollout.waitForGreen }}
              command: [sh, /etc/tabletd/scripts/ready.sh, {{ $role }}]
              {{- else }}
              command: [tabletd, probe, "127.0.0.1:{{ $http }}", --ready]
              {{- end }}
            periodSeconds: 5
            timeoutSeconds: 20
          {{- if $stopSeconds }}
          lifecycle:
            preStop:
              exec: {command: [sh, /etc/tabletd/scripts/gate.sh, stop, {{ $role }}]}
          {{- end }}
          resources: {{ toJson $own.resources }}
          # No subPath, so that changed Secrets reach the running node.
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: scripts, mountPath: /etc/tabletd/scripts, readOnly: true}
            {{- if $.Values.remote.claim }}
            - {name: remote, mountPath: /remote}
            {{- end }}
            {{- if $auth }}
            - {name: auth, mountPath: /etc/tabletd/auth, readOnly: true}
            {{- end }}
            {{- if $tls }}
            - {name: tls, mountPath: /etc/tabletd/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: scripts, configMap: {name: {{ $name }}-scripts}}
        {{- with $.Values.remote.claim }}
        - {name: remote, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- if $auth }}
        - {name: auth, secret: {secretName: {{ quote $auth }}}}
        {{- end }}
        {{- if $tls }}
        - {name: tls, secret: {secretName: {{ quote $tls }}}}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $own.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $own.persistence.size }}}
{{- end }}
