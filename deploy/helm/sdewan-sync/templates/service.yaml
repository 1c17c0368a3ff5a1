apiVersion: v1
kind: Service
metadata:
  {{- include "sdewan-sync.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  # A controller that cannot list the cluster is not ready, and its metrics say why.
  publishNotReadyAddresses: true
  selector:
    {{- include "sdewan-sync.selector" . | nindent 4 }}
  ports:
    - name: metrics
      port: 8080
      targetPort: metrics
