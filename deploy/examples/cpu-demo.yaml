# The bundled model, with its denoiser on two CPU ranks. It needs no GPU and no download.
config:
  model: demo
  device: cpu
  drain_timeout: 120
service:
  httpPort: 8000
stages:
  denoise: {tp: 2}
workers:
  cpusPerRank: 1
  memoryPerRank: 3Gi
  sharedMemory: 512Mi
head:
  cpus: 1
  memory: 4Gi
