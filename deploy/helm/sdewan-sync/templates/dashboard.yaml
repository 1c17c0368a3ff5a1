{{- $dashboard := .Values.dashboard | default dict }}
{{- if $dashboard.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "sdewan-sync.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "sdewan-sync.labelsWith" (list . ($dashboard.labels | default (dict "grafana_dashboard" "1"))) | nindent 4 }}
data:
  sdewan-sync.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
