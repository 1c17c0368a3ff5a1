# Steers all that the pods with the label app=crawler send, except to the cluster's own pods and Services.
# Put in your cluster's ranges. Table 40 needs a default route, and the CNF's main table a route to those ranges.
apiVersion: batch.sdewan.akraino.org/v1alpha1
kind: SdewanApplication
metadata:
  name: all-but-the-cluster
  namespace: default
spec:
  cnfPurpose: cnf1
  appNamespace: default
  podSelector:
    matchLabels:
      app: crawler
  excludedDestinations:
    - 10.244.0.0/16 # pods
    - 10.96.0.0/12 # Services
