{{- define "sdewan-sync.name" -}}
{{- ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) | trunc 55 | trimSuffix "-" -}}
{{- end }}

{{- define "sdewan-sync.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sdewan-sync.labels" -}}
{{ include "sdewan-sync.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "sdewan-sync.metadata" -}}
name: {{ include "sdewan-sync.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "sdewan-sync.labels" . | nindent 2 }}
{{- end }}

{{- define "sdewan-sync.cnfNamespaces" -}}
{{- .Values.cnfNamespaces | default (list .Release.Namespace "default") | uniq | join "," -}}
{{- end }}

{{/* A role and its binding. Takes the root context, a name, rules, and a namespace unless it is cluster-wide. */}}
{{- define "sdewan-sync.grant" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) -}}
{{- range $object := list $kind (printf "%sBinding" $kind) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $object }}
metadata:
  name: {{ include "sdewan-sync.name" $.root }}{{ $.suffix }}
  {{- with $.namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "sdewan-sync.labels" $.root | nindent 4 }}
{{- if eq $object $kind }}
rules:
  {{- include $.rules $.root | nindent 2 }}
{{- else }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "sdewan-sync.name" $.root }}{{ $.suffix }}
subjects:
  - kind: ServiceAccount
    name: {{ include "sdewan-sync.name" $.root }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- end }}
{{- end }}
{{- end }}
