{{- $may := .Files.Get "files/permissions.yaml" | replace "NAME" (include "sdewan-sync.name" .) | fromYaml }}
{{- $cluster := $may.cluster }}
{{- if include "sdewan-sync.hasWebhook" . }}
{{- $cluster = concat $cluster $may.webhook }}
{{- end }}
{{- if include "sdewan-sync.holdsSelectedPods" . }}
{{- $cluster = concat $cluster $may.selected }}
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "sdewan-sync.metadata" . | nindent 2 }}
{{- include "sdewan-sync.grant" (dict "root" . "suffix" "" "rules" $cluster) }}
{{- range splitList "," (include "sdewan-sync.cnfNamespaces" .) }}
{{- include "sdewan-sync.grant" (dict "root" $ "suffix" "-secrets" "rules" $may.secrets "namespace" (eq . "*" | ternary "" .)) }}
{{- end }}
{{- include "sdewan-sync.grant" (dict "root" . "suffix" "-lease" "rules" $may.lease "namespace" .Release.Namespace) }}
{{- if include "sdewan-sync.hasWebhook" . }}
{{- include "sdewan-sync.grant" (dict "root" . "suffix" "-webhook" "rules" $may.certificate "namespace" .Release.Namespace) }}
{{- end }}
{{- if (.Values.agent | default dict).enabled }}
{{- include "sdewan-sync.grant" (dict "root" . "suffix" "-links" "rules" $may.links "namespace" .Release.Namespace) }}
{{- include "sdewan-sync.grant" (dict "root" . "suffix" "-endpoints" "rules" $may.endpoints "namespace" "default") }}
{{- end }}
