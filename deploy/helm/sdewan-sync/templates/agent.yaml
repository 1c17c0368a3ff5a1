{{- $agent := .Values.agent | default dict }}
{{- if $agent.enabled }}
{{- if not $agent.clusterCidrs }}
{{- fail "agent.enabled needs agent.clusterCidrs: the pods', Services' and nodes' ranges, which must never enter a link" }}
{{- end }}
{{- $name := printf "%s-agent" (include "sdewan-sync.name" .) }}
{{- /* A name of its own keeps the agent's pods out of the controller's selectors. */}}
{{- $selector := dict "app.kubernetes.io/name" (printf "%s-agent" .Chart.Name) "app.kubernetes.io/instance" .Release.Name "app.kubernetes.io/component" "agent" }}
{{- $labels := merge (dict "app.kubernetes.io/version" .Chart.AppVersion) $selector }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" $labels | toYaml }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [batch.sdewan.akraino.org]
    resources: [sdewannodes]
    verbs: [list, watch]
  - apiGroups: [batch.sdewan.akraino.org]
    resources: [sdewannodes/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- $metadata | nindent 2 }}
spec:
  # Links outlive the agent, so many nodes can be updated at once. Two agents must never share a node.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 25%
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- toYaml $labels | nindent 8 }}
        # It would be waiting for itself.
        sdewan.akraino.org/wait: "false"
      {{- if semverCompare "<1.30-0" .Capabilities.KubeVersion.Version }}
      annotations:
        container.apparmor.security.beta.kubernetes.io/agent: unconfined
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      # It finds a pod's network namespace through the pod's processes.
      hostPID: true
      terminationGracePeriodSeconds: 5
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" "linux") ($agent.nodeSelector | default dict) | toYaml | nindent 8 }}
      {{- with dig "tolerations" (list (dict "operator" "Exists")) $agent }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $agent.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: agent
          image: {{ include "sdewan-sync.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - agent
            - --log-format={{ .Values.logFormat }}
            - --log-level={{ .Values.logLevel | default "info" }}
          env:
            - name: SDEWAN_SYNC_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: SDEWAN_SYNC_POD_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.uid
          ports:
            - name: probes
              containerPort: 8081
          livenessProbe:
            httpGet:
              path: /healthz
              port: probes
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: probes
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            {{- toYaml ($agent.resources | default dict) | nindent 12 }}
          securityContext:
            # Kubernetes gives capabilities to root alone.
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            {{- if $agent.privileged }}
            privileged: true
            {{- else }}
            capabilities:
              drop: [ALL]
              # To change a pod's network namespace, to enter it, and to open it under /proc.
              add: [NET_ADMIN, SYS_ADMIN, SYS_PTRACE]
            seccompProfile:
              type: RuntimeDefault
            # The usual profiles of both refuse the way into another pod's namespace.
            seLinuxOptions:
              type: spc_t
            {{- if semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version }}
            appArmorProfile:
              type: Unconfined
            {{- end }}
            {{- end }}
{{- end }}
