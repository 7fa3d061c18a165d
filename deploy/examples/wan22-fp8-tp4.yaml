# Wan2.2, quantized to FP8 as it loads, with both experts sharded over the four GPUs of one pod.
config:
  model: Wan-AI/Wan2.2-T2V-A14B-Diffusers
  quantization:
    transformer: fp8
  drain_timeout: 1800
stages:
  denoise: {tp: 4}
workers:
  sharedMemory: 8Gi
modelCache:
  perPod: 150Gi
