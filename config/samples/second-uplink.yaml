# Sends the pods with the label app=backup by the CNF's table 2, if their node has the label uplink=second.
# The controller needs --routing-tables=40,2, and table 2 a route by the second uplink.
apiVersion: batch.sdewan.akraino.org/v1alpha1
kind: SdewanApplication
metadata:
  name: second-uplink
  namespace: default
spec:
  cnfPurpose: cnf1
  appNamespace: default
  podSelector:
    matchLabels:
      app: backup
  nodeSelector:
    matchLabels:
      uplink: second
  routingTable: 2
