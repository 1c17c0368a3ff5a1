# Steers only what the pods with the label app=billing send to the branch ranges, less one subnet.
# The rest of their traffic takes the CNF's usual way. Table 40 needs a route for each destination.
apiVersion: batch.sdewan.akraino.org/v1alpha1
kind: SdewanApplication
metadata:
  name: split-tunnel
  namespace: default
spec:
  cnfPurpose: cnf1
  appNamespace: default
  podSelector:
    matchLabels:
      app: billing
  destinations:
    - 10.20.0.0/16
    - 192.168.50.0/24
  excludedDestinations:
    - 10.20.99.0/24
