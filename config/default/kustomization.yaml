apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - chart.yaml
configurations:
  - injected-image.yaml
# No image is published. Build one from deploy/Dockerfile, and name it here or in an overlay.
images:
  - name: localhost/sdewan-sync
    newName: localhost/sdewan-sync
