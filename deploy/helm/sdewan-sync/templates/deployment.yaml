{{- if and (gt (int .Values.replicaCount) 1) (not .Values.leaderElection) }}
{{- fail "more than one replica needs leaderElection: true, since a CNF must have one writer" }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sdewan-sync.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicaCount }}
  strategy:
    type: {{ ternary "RollingUpdate" "Recreate" .Values.leaderElection }}
  selector:
    matchLabels:
      {{- include "sdewan-sync.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "sdewan-sync.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "sdewan-sync.name" . }}
      enableServiceLinks: false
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
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --check-interval={{ .Values.checkInterval }}
            - --cnf-namespaces={{ include "sdewan-sync.cnfNamespaces" . }}
            - {{ printf "--cnf-server-name=%s" .Values.cnfServerName | quote }}
            - --cross-namespace={{ .Values.crossNamespace }}
            - --log-format={{ .Values.logFormat }}
            {{- if .Values.leaderElection }}
            - --leader-elect
            - --leader-election-namespace={{ .Release.Namespace }}
            {{- end }}
            {{- with .Values.secondaryCidrs }}
            - --secondary-cidrs={{ join "," . }}
            {{- end }}
            {{- with .Values.pruneCidrs }}
            - --prune-cidrs={{ join "," . }}
            {{- end }}
            {{- if .Values.dryRun }}
            - --dry-run
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with .Values.extraEnv }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - name: metrics
              containerPort: 8080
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
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
