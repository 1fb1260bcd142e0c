# Built from deploy/Containerfile, and pushed where the cluster can pull it.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []
# What pods ask for. With nvidia.com/gpu their requests stay as they are.
resource: gpuyard.io/gpu
# What pods give as their schedulerName.
schedulerName: gpuyard
hostNetwork: false

node:
  nodeSelector:
    gpuyard.io/enabled: "true"
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # Where NVIDIA's runtime isn't the default one.
  runtimeClassName: ""
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # A node takes this many GPU containers for each GPU.
  shares: 20
  # A CDI kind, such as nvidia.com/gpu. Without one, GPUs are handed over by NVIDIA_VISIBLE_DEVICES.
  cdi: ""
  reportEvery: 15s
  evictOveruse: false
  # This takes the permission to patch nodes.
  labels: true
  # Serve dcgm-exporter's metrics too.
  dcgm: false
  port: 9400
  capabilities: []
  env: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 256Mi}

scheduler:
  replicas: 1
  # By default the upstream kube-scheduler of the cluster's version.
  image: ""
  lockTime: 15s
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 2Gi}
  extenderResources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 512Mi}

rebalance:
  enabled: true
  dryRun: false
  every: 15s
  patience: 1m
  hold: 10m
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 512Mi}
