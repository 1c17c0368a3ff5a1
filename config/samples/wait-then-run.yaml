# The fastest way to start steered: `wait` becomes the container's command. application.yaml selects the pod.
apiVersion: v1
kind: Pod
metadata:
  name: wait-then-run
  namespace: default
  labels:
    app: web
spec:
  readinessGates:
    - conditionType: sdewan.akraino.org/steered
  containers:
    - name: web
      # Your own image, with /sdewan-sync copied into it.
      image: localhost/web:1
      command: [/sdewan-sync, wait, --file=/etc/sdewan/steered, --timeout=never, --, /web]
      env:
        - name: POD_IPS
          valueFrom:
            fieldRef:
              fieldPath: status.podIPs
        # With these two it starts up to a second sooner, because the webhook fills in the key.
        - name: POD_UID
          valueFrom:
            fieldRef:
              fieldPath: metadata.uid
        - name: SDEWAN_GO_AHEAD_KEY
      volumeMounts:
        - {name: steered, mountPath: /etc/sdewan, readOnly: true}
  volumes:
    - name: steered
      downwardAPI:
        items:
          - path: steered
            fieldRef:
              fieldPath: metadata.annotations['sdewan.akraino.org/steered']
