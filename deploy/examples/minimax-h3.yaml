# MiniMax-H3 in FP8 on seven GPUs: two for the text encoder, four for the denoiser and one for the VAEs.
config:
  model: MiniMaxAI/MiniMax-H3
  quantization:
    transformer: fp8
    text_encoder: fp8
  drain_timeout: 1800
stages:
  encode: {tp: 2}
  denoise: {tp: 4}
workers:
  layout: separate
  memoryPerRank: 48Gi
  sharedMemory: 8Gi
modelCache:
  perPod: 150Gi
