# A route, an application and a pod: all that a steered packet needs. Put in your own purpose, device, gateway and range.
apiVersion: batch.sdewan.akraino.org/v1alpha1
kind: SdewanRoute
metadata:
  name: wan
spec:
  cnfPurpose: cnf1
  destinations: [0.0.0.0/0]
  device: net1
  gateway: 198.51.100.1
---
apiVersion: batch.sdewan.akraino.org/v1alpha1
kind: SdewanApplication
metadata:
  name: web
spec:
  cnfPurpose: cnf1
  appNamespace: default
  podSelector:
    matchLabels:
      app: web
  destinations: [203.0.113.0/24]
  attach: true
---
apiVersion: v1
kind: Pod
metadata:
  name: web
  labels:
    app: web
    # The pod is created together with its application, so this makes it wait even if it comes first.
    sdewan.akraino.org/wait: "true"
spec:
  containers:
    - name: web
      image: busybox:1.37
      command: [sleep, "3600"]
