{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "sdewan-sync.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "sdewan-sync.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: metrics
      {{- with .Values.networkPolicy.metricsFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- if include "sdewan-sync.hasWebhook" . }}
    # From anywhere, since no selector names the API server.
    - ports:
        - port: webhook
    {{- end }}
{{- end }}
