# Steers the addresses on the network `lan` of all but the database pods, in every namespace that has the label wan=yes.
# The controller needs --secondary-cidrs with that network's range.
apiVersion: batch.sdewan.akraino.org/v1alpha1
kind: SdewanApplication
metadata:
  name: branch-lan
  namespace: default
spec:
  cnfPurpose: cnf1
  network: default/lan
  namespaceSelector:
    matchLabels:
      wan: "yes"
  podSelector:
    matchExpressions:
      - {key: tier, operator: NotIn, values: [db]}
