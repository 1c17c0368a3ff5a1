{{/*
`helm upgrade --reuse-values` ignores values.yaml, so a value that an older chart lacks may be absent here. Every
template gives such a value its default again.
*/}}

{{- define "sdewan-sync.name" -}}
{{- ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) | lower | trunc 55 | trimSuffix "-" -}}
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
{{- $names := .Values.cnfNamespaces | default (list "default") }}
{{- has "*" $names | ternary "*" ($names | uniq | join ",") -}}
{{- end }}

{{/* Labels with the user's own added. Takes the root context and those. A key is written once, and ours wins. */}}
{{- define "sdewan-sync.labelsWith" -}}
{{- merge (include "sdewan-sync.labels" (first .) | fromYaml) (last . | default dict) | toYaml -}}
{{- end }}

{{- define "sdewan-sync.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{- /* A tag of digits alone arrives as a number, which would be printed as 2.0260101e+07. */ -}}
{{- .Values.image.repository }}:{{ kindIs "string" $tag | ternary $tag (int64 $tag) -}}
{{- end }}

{{/* Helm reads a number in a file as a float, and would print a large one with an exponent. */}}
{{- define "sdewan-sync.time" -}}
{{- ternary . (int64 .) (kindIs "string" .) -}}
{{- end }}

{{/* Not empty if the webhook is on. A dry run opens no gate, however it was asked for, so it must add none. */}}
{{- define "sdewan-sync.hasWebhook" -}}
{{- $isDryRun := or .Values.dryRun (has "--dry-run" (.Values.extraArgs | default list)) }}
{{- range .Values.extraEnv }}
{{- if and (eq .name "SDEWAN_SYNC_DRY_RUN") (regexMatch "^(?i:1|y|yes|t|true|on)$" (toString .value)) }}
{{- $isDryRun = true }}
{{- end }}
{{- end }}
{{- if and (dig "enabled" true (.Values.webhook | default dict)) (not $isDryRun) }}true{{ end }}
{{- end }}

{{/* Not empty if the pods that applications select wait with no label. */}}
{{- define "sdewan-sync.holdsSelectedPods" -}}
{{- if and (include "sdewan-sync.hasWebhook" .) (dig "selectedPods" true (.Values.webhook | default dict)) }}true{{ end }}
{{- end }}

{{/* The controller's ports, as YAML. */}}
{{- define "sdewan-sync.ports" -}}
{{- range $name, $usual := dict "metrics" 8080 "probes" 8081 "webhook" 9443 }}
{{ $name }}: "{{ dig $name $usual ($.Values.ports | default dict) | int }}"
{{- end }}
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
  {{- range $.rules }}
  {{- list (omit . "optional") | toYaml | nindent 2 }}
  {{- end }}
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
