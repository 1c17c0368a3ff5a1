{{- /*
One entry. Takes the root context, a name, a failure policy, and the requirements on namespaces and on pods.
*/}}
{{- define "sdewan-sync.webhookEntry" }}
{{- /* Only a cluster that was really asked lists kinds. Without one, the version is Helm's guess. */}}
{{- $isAsked := .root.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingWebhookConfiguration" }}
  - name: {{ .name }}.sdewan.akraino.org
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: {{ .failurePolicy }}
    {{- /* A later webhook may put its own init container ahead of ours. */}}
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 5
    clientConfig:
      service:
        name: {{ include "sdewan-sync.name" .root }}-webhook
        namespace: {{ .root.Release.Namespace | quote }}
        path: /inject
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
        {{- range .namespaces }}
        - {{ toJson . }}
        {{- end }}
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [{{ .root.Chart.Name }}]}
        {{- range .pods }}
        - {{ toJson . }}
        {{- end }}
    {{- if and $isAsked (semverCompare ">=1.28.0-0" .root.Capabilities.KubeVersion.Version) }}
    matchConditions:
      - name: not-on-the-host-network
        expression: "!has(object.spec.hostNetwork) || !object.spec.hostNetwork"
    {{- end }}
{{- end }}

{{- if include "sdewan-sync.hasWebhook" . -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "sdewan-sync.name" . }}-webhook
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "sdewan-sync.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "sdewan-sync.selector" . | nindent 4 }}
  ports:
    - name: webhook
      port: 443
      targetPort: webhook
---
# For the pods that have the label, or whose namespace has, and for the CNFs' pods. The controller makes the certificate
# and writes each caBundle, so this is the same whenever it is rendered.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "sdewan-sync.name" . }}
  labels:
    {{- include "sdewan-sync.labels" . | nindent 4 }}
  annotations:
    # AKS would otherwise edit each namespaceSelector, and every server-side apply would then conflict.
    admissions.enforcer/disabled: "true"
webhooks:
  {{- $label := "sdewan.akraino.org/wait" }}
  {{- $true := dict "key" $label "operator" "In" "values" (list "true") }}
  {{- $notTrue := dict "key" $label "operator" "NotIn" "values" (list "true") }}
  {{- $false := dict "key" $label "operator" "In" "values" (list "false") }}
  {{- $notFalse := dict "key" $label "operator" "NotIn" "values" (list "false") }}
  {{- $purpose := dict "key" "sdewanPurpose" "operator" "Exists" }}
  {{- $noPurpose := dict "key" "sdewanPurpose" "operator" "DoesNotExist" }}
  {{- $cnfNamespaces := splitList "," (include "sdewan-sync.cnfNamespaces" .) }}
  {{- $inCnfNamespace := list }}

  {{- /* Selectors cannot say "or", so each case has an entry. A pod's own label wins over its namespace's. */}}
  {{- $entries := list
    (dict "name" "namespace.wait" "namespaces" (list $true) "pods" (list $noPurpose $notFalse))
    (dict "name" "pod.wait" "namespaces" (list $notTrue) "pods" (list $noPurpose $true)) }}
  {{- if not (has "*" $cnfNamespaces) }}
  {{- $inCnfNamespace = list (dict "key" "kubernetes.io/metadata.name" "operator" "In" "values" $cnfNamespaces) }}
  {{- $elsewhere := dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" $cnfNamespaces }}
  {{- $entries = concat $entries (list
    (dict "name" "namespace.purpose.wait" "namespaces" (list $true $elsewhere) "pods" (list $purpose $notFalse))
    (dict "name" "pod.purpose.wait" "namespaces" (list $notTrue $elsewhere) "pods" (list $purpose $true))) }}
  {{- end }}
  {{- range $entries }}
  {{- include "sdewan-sync.webhookEntry" (set (set . "root" $) "failurePolicy" "Fail") }}
  {{- end }}

  {{- /* A pod that starts unsteered leaks, but a CNF that cannot start stops all traffic. */}}
  {{- range list
    (dict "name" "namespace.cnf" "namespaces" (append $inCnfNamespace $notFalse) "pods" (list $purpose $notFalse))
    (dict "name" "pod.cnf" "namespaces" (append $inCnfNamespace $false) "pods" (list $purpose $true)) }}
  {{- include "sdewan-sync.webhookEntry" (set (set . "root" $) "failurePolicy" "Ignore") }}
  {{- end }}
{{- if include "sdewan-sync.holdsSelectedPods" . }}
---
# For the pods that applications select. The controller keeps the entries, so there is no `webhooks` key to own them.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "sdewan-sync.name" . }}-selected
  labels:
    {{- include "sdewan-sync.labels" . | nindent 4 }}
{{- end }}
{{- end }}
