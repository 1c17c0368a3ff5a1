# Steers the pods that have the label app=web through the CNF that has the label sdewanPurpose=cnf1.
apiVersion: batch.sdewan.akraino.org/v1alpha1
kind: SdewanApplication
metadata:
  name: web
  namespace: default
  labels:
    sdewanPurpose: cnf1
spec:
  appNamespace: default
  podSelector:
    matchLabels:
      app: web
