{{- if and (gt (int .Values.replicaCount) 1) (not .Values.leaderElection) }}
{{- fail "more than one replica needs leaderElection: true, since a CNF must have one writer" }}
{{- end }}
{{- $ports := include "sdewan-sync.ports" . | fromYaml -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sdewan-sync.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicaCount }}
  strategy:
    {{- if and .Values.leaderElection .Values.hostNetwork }}
    # An old and a new pod cannot share a node's ports, so on a single node the old one must go first.
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 1
    {{- else if .Values.leaderElection }}
    type: RollingUpdate
    # The defaults, spelled out: server-side apply removes only what it set, and Recreate forbids them.
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: 25%
    {{- else }}
    type: Recreate
    {{- end }}
  selector:
    matchLabels:
      {{- include "sdewan-sync.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "sdewan-sync.labelsWith" (list . .Values.podLabels) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "sdewan-sync.name" . }}
      enableServiceLinks: false
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      # Longer than a write to a CNF may take, so that none is cut short.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: controller
          image: {{ include "sdewan-sync.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --check-interval={{ include "sdewan-sync.time" .Values.checkInterval }}
            - --cnf-namespaces={{ include "sdewan-sync.cnfNamespaces" . }}
            {{- if ne $ports.metrics "8080" }}
            - --metrics-bind-address=:{{ $ports.metrics }}
            {{- end }}
            {{- if ne $ports.probes "8081" }}
            - --health-probe-bind-address=:{{ $ports.probes }}
            {{- end }}
            - {{ printf "--cnf-server-name=%s" .Values.cnfServerName | quote }}
            - --cross-namespace={{ .Values.crossNamespace }}
            - --log-format={{ .Values.logFormat }}
            {{- if .Values.leaderElection }}
            - --leader-elect
            {{- else }}
            - --leader-elect=false
            {{- end }}
            - --leader-election-namespace={{ .Release.Namespace }}
            {{- if ne (.Values.logLevel | default "info") "info" }}
            - --log-level={{ .Values.logLevel }}
            {{- end }}
            {{- $tables := list }}
            {{- range .Values.routingTables | default (list 40) }}
            {{- $tables = append $tables (int64 .) }}
            {{- end }}
            {{- if ne (join "," $tables) "40" }}
            - --routing-tables={{ join "," $tables }}
            {{- end }}
            {{- if and (hasKey .Values "maxRulesPerNamespace") (ne (int64 .Values.maxRulesPerNamespace) 10000) }}
            - --max-rules-per-namespace={{ int64 .Values.maxRulesPerNamespace }}
            {{- end }}
            {{- if eq (toString .Values.restoreRoutes) "false" }}
            - --restore-routes=false
            {{- end }}
            {{- with .Values.secondaryCidrs }}
            - --secondary-cidrs={{ join "," . }}
            {{- end }}
            {{- with .Values.pruneCidrs }}
            - --prune-cidrs={{ join "," . }}
            {{- end }}
            {{- $agent := .Values.agent | default dict }}
            {{- if $agent.enabled }}
            - --cluster-cidrs={{ join "," $agent.clusterCidrs }}
            - --link-port={{ $agent.port | default 4790 | int }}
            {{- end }}
            {{- if .Values.dryRun }}
            - --dry-run
            {{- end }}
            {{- if include "sdewan-sync.hasWebhook" . }}
            {{- $webhook := .Values.webhook | default dict }}
            - --webhook-configuration={{ include "sdewan-sync.name" . }}
            {{- if include "sdewan-sync.holdsSelectedPods" . }}
            - --webhook-selected-configuration={{ include "sdewan-sync.name" . }}-selected
            {{- end }}
            {{- if ne $ports.webhook "9443" }}
            - --webhook-bind-address=:{{ $ports.webhook }}
            {{- end }}
            - --webhook-namespace={{ .Release.Namespace }}
            - --inject-pull-policy={{ $webhook.imagePullPolicy | default .Values.image.pullPolicy }}
            {{- range $webhook.imagePullSecrets }}
            - --inject-pull-secrets={{ .name }}
            {{- end }}
            {{- with $webhook.waitTimeout }}
            - --inject-timeout={{ include "sdewan-sync.time" . }}
            {{- end }}
            {{- with $webhook.resources }}
            - {{ printf "--inject-resources=%s" (toJson .) | quote }}
            {{- end }}
            {{- with $webhook.securityContext }}
            - {{ printf "--inject-security-context=%s" (toJson .) | quote }}
            {{- end }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if or .Values.extraEnv (include "sdewan-sync.hasWebhook" .) }}
          env:
            {{- if include "sdewan-sync.hasWebhook" . }}
            # A variable and not a flag, so that kustomize's `images` can find it.
            - name: SDEWAN_SYNC_INJECT_IMAGE
              value: {{ (.Values.webhook | default dict).image | default (include "sdewan-sync.image" .) | quote }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          ports:
            - name: metrics
              containerPort: {{ $ports.metrics }}
            - name: probes
              containerPort: {{ $ports.probes }}
            {{- if include "sdewan-sync.hasWebhook" . }}
            - name: webhook
              containerPort: {{ $ports.webhook }}
            {{- end }}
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
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
