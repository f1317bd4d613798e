{{/* Short enough that a StatefulSet's revision label, which adds the role and a hash, fits in 63 characters. */}}
{{- define "tabletd.name" -}}
{{- ternary .Release.Name (printf "%s-tabletd" .Release.Name) (contains "tabletd" .Release.Name) | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{/* Helm reads numbers as floats, and would print a large one with an exponent. */}}
{{- define "tabletd.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) }}
{{- end }}

{{- define "tabletd.image" -}}
{{ .Values.image.repository }}:{{ include "tabletd.text" (.Values.image.tag | default .Chart.AppVersion) }}
{{- end }}

{{/* Empty for the namespace's default. */}}
{{- define "tabletd.serviceAccount" -}}
{{- with .Values.serviceAccount }}{{ .name | default (ternary (include "tabletd.name" $) "" (not (empty .create))) }}{{ end -}}
{{- end }}

{{/* The next five take a list of the root context and a role. */}}

{{- define "tabletd.selector" -}}
app.kubernetes.io/name: tabletd
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tabletd.labels" -}}
{{ include "tabletd.selector" . }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
helm.sh/chart: tabletd-{{ (first .).Chart.Version }}
{{- end }}

{{/* The gRPC port. HTTP is one above it, and Fluss three. */}}
{{- define "tabletd.port" -}}
{{ ternary 9120 9130 (eq (last .) "server") }}
{{- end }}

{{- define "tabletd.domain" -}}
{{- $root := first . -}}
{{ include "tabletd.name" $root }}-{{ last . }}.{{ $root.Release.Namespace }}.svc.{{ $root.Values.clusterDomain }}
{{- end }}

{{/* The gRPC addresses of the role's pods. */}}
{{- define "tabletd.addresses" -}}
{{- $root := first . -}}
{{- $role := last . -}}
{{- range $ordinal := until (int (get $root.Values $role).replicas) -}}
{{ if $ordinal }},{{ end }}{{ include "tabletd.name" $root }}-{{ $role }}-{{ $ordinal }}.{{ include "tabletd.domain" $ }}:{{ include "tabletd.port" $ }}
{{- end -}}
{{- end }}

{{- define "tabletd.podSecurity" -}}
automountServiceAccountToken: false
# A Service named tabletd would add variables that look like settings.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "tabletd.container" -}}
image: {{ include "tabletd.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
