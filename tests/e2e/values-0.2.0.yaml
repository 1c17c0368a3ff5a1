# The default values of the chart of release 0.2.0.
enabled: true
image:
  repository: localhost/sdewan-sync
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
replicaCount: 1
leaderElection: true
crd:
  install: true
cnfNamespaces: []
crossNamespace: cnf-namespace
secondaryCidrs: []
pruneCidrs: []
routingTables: [40]
restoreRoutes: false
cnfServerName: "{ip}.{namespace}.pod.cluster.local"
checkInterval: 30s
dryRun: false
logFormat: text
logLevel: info
extraArgs: []
extraEnv: []
webhook:
  enabled: true
  image: ""
  imagePullPolicy: ""
  imagePullSecrets: []
  waitTimeout: ""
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
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
alerts:
  enabled: false
  labels: {}
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
networkPolicy:
  enabled: false
  metricsFrom: []
