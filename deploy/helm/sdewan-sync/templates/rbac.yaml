{{- define "sdewan-sync.clusterRules" -}}
- apiGroups: [batch.sdewan.akraino.org]
  resources: [sdewanapplications]
  verbs: [get, list, watch, patch]
- apiGroups: [batch.sdewan.akraino.org]
  resources: [sdewanapplications/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [pods, namespaces]
  verbs: [list, watch]
# The readiness gate and its annotation.
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [list, watch]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [sdewanapplications.batch.sdewan.akraino.org]
  verbs: [get, list, watch]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
{{- end }}

{{- define "sdewan-sync.secretRules" -}}
- apiGroups: [""]
  resources: [secrets]
  verbs: [get]
{{- end }}

{{- define "sdewan-sync.leaseRules" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [sdewan-sync]
  verbs: [get, update]
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "sdewan-sync.metadata" . | nindent 2 }}
{{- include "sdewan-sync.grant" (dict "root" . "suffix" "" "rules" "sdewan-sync.clusterRules") }}
{{- range splitList "," (include "sdewan-sync.cnfNamespaces" .) }}
{{- include "sdewan-sync.grant" (dict "root" $ "suffix" "-secrets" "rules" "sdewan-sync.secretRules" "namespace" .) }}
{{- end }}
{{- if .Values.leaderElection }}
{{- include "sdewan-sync.grant" (dict "root" . "suffix" "-lease" "rules" "sdewan-sync.leaseRules" "namespace" .Release.Namespace) }}
{{- end }}
