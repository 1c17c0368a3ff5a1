# For a parent chart's `condition`. This chart does not read it.
enabled: true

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
  # The CRDs stay when the release is uninstalled, since deleting one deletes every resource of its kind.
  install: true

# The namespaces in which a Deployment can be a CNF, or ["*"] for all. Whoever can create one there can steer any pod.
# Secrets can be read only here.
cnfNamespaces: [default]
# Which applications may select pods outside their own namespace: any, cnf-namespace or none.
crossNamespace: cnf-namespace
# The ranges in which addresses on secondary networks count. Empty turns spec.network off.
secondaryCidrs: []
# Rules of no known owner are removed inside these ranges.
pruneCidrs: []
# The CNF's routing tables that an application's routingTable may name.
routingTables: [40]
# The most rules that a confined namespace's applications may have on one CNF. 0 is no limit.
maxRulesPerNamespace: 10000
# Put back someone else's route that the CNF has lost from its kernel but still has stored.
restoreRoutes: true
# The name in the CNF's certificate. {ip} is the replica's address with dashes.
cnfServerName: "{ip}.{namespace}.pod.cluster.local"
checkInterval: 30s
dryRun: false
# text or json.
logFormat: text
# error, warn, info or debug.
logLevel: info
extraArgs: []
extraEnv: []

# Makes a new pod wait until it is steered, and keeps a new CNF replica unready until it holds every rule.
webhook:
  # dryRun turns it off too.
  enabled: true
  # With false, a pod waits only if it or its namespace has the label sdewan.akraino.org/wait=true.
  selectedPods: true
  # The init container's image, with its tag, and pull policy. Empty means the controller's.
  image: ""
  imagePullPolicy: ""
  # Added to each pod that waits, as [{name: NAME}]. The Secrets must be in that pod's namespace.
  imagePullSecrets: []
  # After this the init container fails, which ends a pod with restartPolicy Never. Empty means no limit.
  waitTimeout: ""
  # The init container's resources, for every pod alike. Empty means a small size, fitted to each pod and namespace.
  resources: {}
  # Merged into the init container's security context.
  securityContext: {}

# A DaemonSet that links the pods of applications with `attach` to the CNF. See docs/attaching.md.
agent:
  enabled: false
  # The pods', Services' and nodes' ranges, which never enter a link. Required with the agent.
  clusterCidrs: []
  # The links' UDP port. A NetworkPolicy must allow it both ways.
  port: 4790
  # For a node that refuses the agent its three capabilities, or the way into pods' namespaces.
  privileged: false
  resources:
    requests:
      cpu: 20m
      memory: 24Mi
    limits:
      memory: 128Mi
  # It must run on every node that has an attached pod or a replica of the CNF.
  nodeSelector: {}
  tolerations:
    - operator: Exists
  priorityClassName: ""

# For an API server that cannot reach pods' addresses, as on EKS with another network plugin. The ports are then the
# node's, so choose free ones.
hostNetwork: false
ports:
  metrics: 8080
  probes: 8081
  webhook: 9443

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

# A ConfigMap with a Grafana dashboard. The label is the one that Grafana's sidecar looks for.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

networkPolicy:
  # Lets only the metrics and webhook ports in.
  enabled: false
  # NetworkPolicy peers that may scrape. Empty means anyone.
  metricsFrom: []
