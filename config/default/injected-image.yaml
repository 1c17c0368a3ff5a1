# Makes `images`, here or in an overlay, also rename the image that the webhook injects.
images:
  - kind: Deployment
    path: spec/template/spec/containers[]/env[]/value
