# Pods that open no connection, and take none, until they are steered. application.yaml selects them.
# This is for a cluster with no webhook. With one, every selected pod does the same.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  namespace: default
spec:
  replicas: 2
  selector:
    matchLabels:
      app: web
  template:
    metadata:
      labels:
        app: web
    spec:
      # Holds back inbound traffic, and asks for the annotation.
      readinessGates:
        - conditionType: sdewan.akraino.org/steered
      initContainers:
        # Holds back the containers after it. The image is the one that you built for the controller.
        - name: wait-until-steered
          image: localhost/sdewan-sync:0.3.0
          args: [wait, --file=/etc/sdewan/steered, --timeout=120s]
          env:
            - name: POD_IPS
              valueFrom:
                fieldRef:
                  fieldPath: status.podIPs
          volumeMounts:
            - {name: steered, mountPath: /etc/sdewan, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
      containers:
        - name: web
          image: docker.io/library/nginx:stable
      volumes:
        - name: steered
          downwardAPI:
            items:
              - path: steered
                fieldRef:
                  fieldPath: metadata.annotations['sdewan.akraino.org/steered']
