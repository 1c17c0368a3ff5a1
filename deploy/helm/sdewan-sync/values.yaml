# No image is published. Build one from deploy/Dockerfile, and name it here.
image:
  repository: localhost/sdewan-sync
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One leads, and the rest stand by. More than one gets a PodDisruptionBudget.
replicaCount: 1
leaderElection: true

crd:
  # The CRD stays when the release is uninstalled, since deleting it deletes every application.
  install: true

# Where CNFs run. Secrets can be read only here. Empty means the release's namespace and `default`.
cnfNamespaces: []
# Which applications may select pods outside their own namespace: any, cnf-namespace or none.
crossNamespace: cnf-namespace
# The ranges in which addresses on secondary networks count. Empty turns spec.network off.
secondaryCidrs: []
# Rules of no known owner are removed inside these ranges.
pruneCidrs: []
# The name in the CNF's certificate. {ip} is the replica's address with dashes.
cnfServerName: "{ip}.{namespace}.pod.cluster.local"
checkInterval: 30s
dryRun: false
# text or json.
logFormat: text
extraArgs: []
extraEnv: []

# docs/performance.md says how to size these.
resources:
  requests:
    cpu: 20m
    memory: 32Mi
  limits:
    memory: 128Mi

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""

# These two need the Prometheus Operator's CRDs.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
alerts:
  enabled: false
  labels: {}

networkPolicy:
  # Lets only the metrics port in.
  enabled: false
  # NetworkPolicy peers that may scrape. Empty means anyone.
  metricsFrom: []
