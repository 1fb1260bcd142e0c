# Built from deploy/Containerfile, and pushed where the cluster can pull it.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []
# classic: a device plugin and a second scheduler. dra: a DRA driver for the cluster's own scheduler.
mode: classic
# What pods ask for. With nvidia.com/gpu their requests stay as they are, as they also do under dra.
resource: gpuyard.io/gpu
# What pods give as their schedulerName.
schedulerName: gpuyard
hostNetwork: false

node:
  nodeSelector:
    gpuyard.io/enabled: "true"
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # Where NVIDIA's runtime isn't the default one. Under the GPU Operator it is nvidia.
  runtimeClassName: ""
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # A node takes this many GPU containers for each GPU.
  shares: 20
  # How GPUs are handed over. By default it is by CDI where a spec has them, and else by NVIDIA_VISIBLE_DEVICES.
  # `any`, or a kind such as nvidia.com/gpu, insists on CDI, and so does a runtimeClassName. `none` never uses it.
  cdi: ""
  # When pods are held to their shares: auto (after a self-test), always or never.
  guard: auto
  # Nodes with MIG instances need this, which gives the agent SYS_ADMIN.
  mig: false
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
  port: 9402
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
  port: 9403
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 512Mi}

webhook:
  # Under classic it sends unchanged GPU pods to the scheduler, and is off by default. Under dra it packs pods, and is on.
  enabled: null
  port: 9443
  metricsPort: 9404
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 512Mi}

# For the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
