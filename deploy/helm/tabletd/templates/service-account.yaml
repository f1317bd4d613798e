{{- if (.Values.serviceAccount).create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "tabletd.serviceAccount" . | quote }}
  labels: {{- include "tabletd.labels" (list . "identity") | nindent 4 }}
  annotations: {{ toJson (.Values.serviceAccount.annotations | default dict) }}
automountServiceAccountToken: false
{{- end }}
