{{- if .Values.alerts.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "sdewan-sync.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "sdewan-sync.labelsWith" (list . .Values.alerts.labels) | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
