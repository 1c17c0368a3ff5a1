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
{{- /* Only a cluster that was really asked lists kinds. Without one, the version is Helm's guess. */}}
{{- $isAsked := .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingWebhookConfiguration" }}
{{- $hasMatchConditions := and $isAsked (semverCompare ">=1.28.0-0" .Capabilities.KubeVersion.Version) }}
# The controller makes the certificate and writes each caBundle, so this is the same whenever it is rendered.
# Selectors cannot say "or", so there is one entry for a namespace's label and one for a pod's own.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "sdewan-sync.name" . }}
  labels:
    {{- include "sdewan-sync.labels" . | nindent 4 }}
webhooks:
  {{- range $subject := list "wait" "cnf" }}
  {{- range $labelled := list "namespace" "pod" }}
  - name: {{ $labelled }}.{{ $subject }}.sdewan.akraino.org
    admissionReviewVersions: [v1]
    sideEffects: None
    {{- /* A pod that starts unsteered leaks, but a CNF that cannot start stops all traffic. */}}
    failurePolicy: {{ eq $subject "cnf" | ternary "Ignore" "Fail" }}
    timeoutSeconds: 5
    clientConfig:
      service:
        name: {{ include "sdewan-sync.name" $ }}-webhook
        namespace: {{ $.Release.Namespace | quote }}
        path: /inject
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
        - {key: sdewan.akraino.org/wait, operator: {{ eq $labelled "namespace" | ternary "In" "NotIn" }}, values: ["true"]}
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [{{ $.Chart.Name }}]}
        - {key: sdewanPurpose, operator: {{ eq $subject "cnf" | ternary "Exists" "DoesNotExist" }}}
        {{- if eq $labelled "namespace" }}
        - {key: sdewan.akraino.org/wait, operator: NotIn, values: ["false"]}
        {{- else }}
        - {key: sdewan.akraino.org/wait, operator: In, values: ["true"]}
        {{- end }}
    {{- if $hasMatchConditions }}
    matchConditions:
      - name: not-on-the-host-network
        expression: "!has(object.spec.hostNetwork) || !object.spec.hostNetwork"
    {{- end }}
  {{- end }}
  {{- end }}
{{- end }}
