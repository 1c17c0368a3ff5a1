{{- define "sdewan-sync.clusterRules" -}}
- apiGroups: [batch.sdewan.akraino.org]
  resources: [sdewanapplications]
  verbs: [get, list, watch, patch]
- apiGroups: [batch.sdewan.akraino.org]
  resources: [sdewanapplications/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [pods, namespaces, nodes]
  verbs: [list, watch]
# The readiness gates and the annotation.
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
# For `release`, which looks for a controller at work in any namespace.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [sdewan-sync]
  verbs: [list]
{{- if include "sdewan-sync.hasWebhook" . }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames:
    - {{ include "sdewan-sync.name" . | quote }}
    {{- if include "sdewan-sync.holdsSelectedPods" . }}
    - {{ include "sdewan-sync.name" . }}-selected
    {{- end }}
  verbs: [get, list, watch, patch]
# To fit the injected container to each namespace.
- apiGroups: [""]
  resources: [limitranges]
  verbs: [list, watch]
{{- end }}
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
  verbs: [get, update, patch]
{{- end }}

{{- define "sdewan-sync.certificateRules" -}}
# `create` can be held to one name, because the Secret is made by server-side apply.
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "sdewan-sync.name" . }}-webhook]
  verbs: [get, list, watch, create, patch]
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "sdewan-sync.metadata" . | nindent 2 }}
{{- include "sdewan-sync.grant" (dict "root" . "suffix" "" "rules" "sdewan-sync.clusterRules") }}
{{- range splitList "," (include "sdewan-sync.cnfNamespaces" .) }}
{{- include "sdewan-sync.grant" (dict "root" $ "suffix" "-secrets" "rules" "sdewan-sync.secretRules" "namespace" (eq . "*" | ternary "" .)) }}
{{- end }}
{{- include "sdewan-sync.grant" (dict "root" . "suffix" "-lease" "rules" "sdewan-sync.leaseRules" "namespace" .Release.Namespace) }}
{{- if include "sdewan-sync.hasWebhook" . }}
{{- include "sdewan-sync.grant" (dict "root" . "suffix" "-webhook" "rules" "sdewan-sync.certificateRules" "namespace" .Release.Namespace) }}
{{- end }}
