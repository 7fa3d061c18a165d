# serve: a RayCluster whose head runs the gateway. batch: a RayJob that works through a prompt file.
mode: serve

image:
  repository: quadtone  # built from deploy/Dockerfile
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# The keys of `quadtone serve --config`, except those that the chart sets: stages, addresses, ports and credentials.
config:
  model: demo
  device: cuda  # or cpu
  drain_timeout: 600  # the pods' grace period follows it
  # max_replicas: 4  # turns on the autoscaler, which adds pods for up to this many denoisers of each shape
  # models:  # in place of `model`. An entry takes the model keys, aliases, defaults, replicas and max_replicas, but no `stages`
  #   fast: {model: black-forest-labs/FLUX.1-schnell, replicas: 1}
  #   video: {model: Wan-AI/Wan2.2-T2V-A14B-Diffusers, tp: 4, replicas: 0}

# With several config.models: the one for requests that name none. Helm does not keep their order.
defaultModel: ""

# An upgrade that changes only `replicas`, config.models, defaultModel or the number in config.max_replicas restarts no pod.
# With denoise.replicas 0, workers start on demand, and the autoscaler leaves only the head while there is none.
# Without config.max_replicas, there are enough pods for the replicas that always run and for any one model with
# `replicas: 0`. With it, only the pods that always run are kept. If an upgrade lowers their number, KubeRay chooses which go.
stages:
  encode: {replicas: 1, tp: 1}
  denoise: {replicas: 1, tp: 1, sp: 1, cfg_parallel: false}
  decode: {replicas: 1, tp: 1}

workers:
  # shared: a pod for each denoiser replica, whose GPUs the encoder and the VAE also use.
  # separate: a pod for each replica of each stage. Do not use it for a classic pipeline, which has only one stage.
  layout: shared
  # The ranks of a denoiser pod. 0: those of one replica, which is tp × sp, doubled by cfg_parallel.
  # For models of several shapes, give the widest one's. Narrower replicas then share pods.
  ranksPerPod: 0
  # A pod gets these, and on cuda one GPU, for each of its ranks.
  cpusPerRank: 4
  memoryPerRank: 32Gi  # must cover config.model_cache_gib, for the pod's encoder and decoder too
  sharedMemory: 2Gi  # /dev/shm, for NCCL and Ray's object store. It counts against the pod's memory
  disruptionBudget: true  # evictions leave half of each group's replicas, rounded down
  gpuResource: nvidia.com/gpu
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

head:
  cpus: 2
  memory: 6Gi
  sharedMemory: 512Mi
  nodeSelector: {}
  tolerations: []
  affinity: {}

ray:
  version: 2.61.0  # the one in the image
  objectStore: 256Mi  # tensors do not pass through it

# Mounted at /models in every pod. With neither a claim nor a size, each pod downloads into its own emptyDir.
modelCache:
  perPod: ""  # the disk that each worker pod asks of its node for that, such as 50Gi
  existingClaim: ""
  size: ""  # makes a claim, which is kept at uninstall
  storageClass: ""  # pods on several nodes need a shared file system; the default class is usually block storage
  accessMode: ReadWriteMany

# Mounted in the head pod, for jobs, their results and added LoRAs. A batch has none.
# With neither a claim nor a size, they end with the server, which then finishes its whole queue when it drains.
state:
  existingClaim: ""
  size: 10Gi  # makes a claim, which is kept at uninstall. Leave room above config.job_storage_mib, for LoRAs and snapshots
  storageClass: ""  # default: the cluster's. Where it has none, the head pod stays Pending until this names one
  accessMode: ReadWriteOnce

# Names of existing Secrets.
secrets:
  apiToken: ""  # key `token`. Default: one is generated, and kept across upgrades. With `helm template`, name your own
  callbacks: ""  # key `secret`, which signs the callbacks that config.callbacks.allow permits
  keys: ""  # key `keys.yaml`: named API keys, beside that token. A change needs no restart
  hubToken: ""  # key `token`, for gated models
  tls: ""  # keys `tls.crt` and `tls.key`. Default: no TLS
  signing: ""  # keys `tls.crt` and `tls.key`, to sign outputs with
  storage: ""  # its keys become the head pod's variables, such as AWS_ACCESS_KEY_ID, for config.results or a batch's URLs
  rayToken: ""  # key `auth_token`. Default: KubeRay generates one

service:
  type: ClusterIP
  port: 50051
  httpPort: 0  # for the HTTP API and the page, such as 8000. 0: they are off
  annotations: {}

networkPolicy:
  enabled: true
  # Lists of NetworkPolicy peers. An empty list admits nobody.
  clients:
    - podSelector: {}  # this namespace
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  operator:  # KubeRay asks the head for a job's status, and does not retry a job whose head it cannot reach
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/component: kuberay-operator}

metrics:
  annotations: false  # prometheus.io/* on the head pod
  podMonitor: false  # needs the Prometheus operator
  podMonitorLabels: {}  # also for the alerts
  alerts: false  # monitoring/alerts.yaml as a PrometheusRule. Needs podMonitor
  dashboard: false  # monitoring/dashboard.json in a ConfigMap that Grafana's sidecar loads

batch:
  # A file on the data volume, a URL such as s3://bucket/prompts.csv or, if `prompts` is given, the name that says which format that is in.
  promptsFile: prompts.txt
  prompts: ""
  out: out  # a folder on the data volume, or a URL such as s3://bucket/pictures
  args: []  # request flags, such as [--steps, "4"]
  retries: 2  # each resumes where the last one stopped
  # Mounted at /data in the head pod. No claim is made if `out` is a URL.
  data:
    existingClaim: ""
    size: 10Gi
    storageClass: ""
    accessMode: ReadWriteOnce

env: []  # for every Ray container
podLabels: {}
podAnnotations: {}
serviceAccountName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
