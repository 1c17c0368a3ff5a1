# What the controller may do. The chart grants these rules, and `sdewan-sync check` asks whether each is granted.
# NAME stands for the chart's name for its objects. The controller steers without a rule that is `optional`.

# In every namespace.
cluster:
  - apiGroups: [batch.sdewan.akraino.org]
    resources: [sdewanapplications, sdewanroutes]
    verbs: [get, list, watch, patch]
  - apiGroups: [batch.sdewan.akraino.org]
    resources: [sdewanapplications/status, sdewanroutes/status]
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
    resourceNames: [sdewanapplications.batch.sdewan.akraino.org, sdewanroutes.batch.sdewan.akraino.org]
    verbs: [get, list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
    optional: true
  # For `release`, which looks for a controller at work in any namespace.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [sdewan-sync]
    verbs: [list]
    optional: true

# In every namespace, if there is a webhook.
webhook:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: ["NAME"]
    verbs: [get, list, watch, patch]
  # To fit the injected container to each namespace.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list, watch]
    optional: true

# In every namespace, if selected pods wait with no label.
selected:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: ["NAME-selected"]
    verbs: [get, list, watch, patch]

# In each CNF namespace.
secrets:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]

# In the controller's namespace.
lease:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [sdewan-sync]
    verbs: [get, update]

# In the controller's namespace, if there is a webhook.
certificate:
  # `create` can be held to one name, because the Secret is made by server-side apply.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: ["NAME-webhook"]
    verbs: [get, list, watch, create, patch]

# In the controller's namespace, if there is an agent.
links:
  - apiGroups: [batch.sdewan.akraino.org]
    resources: [sdewannodes]
    verbs: [list, watch, create, patch, delete]

# In the namespace `default`, if there is an agent. The API server's own addresses must never enter a link.
endpoints:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [list, watch]
