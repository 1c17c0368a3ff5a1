# The way into the WAN, which is kept in table 40 of every replica. Put in your CNF's own device and gateway.
apiVersion: batch.sdewan.akraino.org/v1alpha1
kind: SdewanRoute
metadata:
  name: wan
spec:
  cnfPurpose: cnf1
  destinations: [0.0.0.0/0]
  device: net1
  gateway: 198.51.100.1
