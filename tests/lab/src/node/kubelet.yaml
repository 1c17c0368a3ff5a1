apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
resolvConf: ""
# Nothing answers there, and nothing asks. Without it each pod raises a Warning.
clusterDNS: [10.96.0.10]
volumePluginDir: /var/lib/volume-plugins
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
# These ask for nothing that root in a container may lack, and for no change to the machine.
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: 16384
# For the CNF's pod. They hold in its network namespace alone.
allowedUnsafeSysctls: ["net.ipv4.*"]
# No image can be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 50Mi}
