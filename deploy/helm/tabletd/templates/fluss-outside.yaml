{{- if (.Values.flussOutside).host }}
{{- if .Values.insecure }}
{{- fail "flussOutside.host needs auth.secret, or anyone who reaches a node port could delete everything" }}
{{- end }}
{{- if and .Values.tls.secret (not .Values.tls.allowPlaintextFluss) }}
{{- fail "flussOutside.host needs tls.allowPlaintextFluss=true" }}
{{- end }}
{{- $at := list . "server" }}
{{- range $ordinal := until (int .Values.server.replicas) }}
{{- $pod := printf "%s-server-%d" (include "tabletd.name" $) $ordinal }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $pod }}-fluss
  labels: {{- include "tabletd.labels" $at | nindent 4 }}
spec:
  type: NodePort
  # A server leads buckets before the cluster is green.
  publishNotReadyAddresses: true
  selector:
    {{- include "tabletd.selector" $at | nindent 4 }}
    statefulset.kubernetes.io/pod-name: {{ $pod }}
  ports:
    - {name: fluss, port: 9123, nodePort: {{ add ($.Values.flussOutside.firstPort | default 30123) $ordinal }}}
{{- end }}
{{- end }}
