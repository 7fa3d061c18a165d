# FLUX.1-schnell with Nunchaku's 4-bit transformer, all on one GPU.
config:
  model: black-forest-labs/FLUX.1-schnell
  component:
    transformer: nunchaku-ai/nunchaku-flux.1-schnell/svdq-int4_r32-flux.1-schnell.safetensors
  quantization:
    text_encoder_2: fp8
modelCache:
  perPod: 50Gi
secrets:
  hubToken: hub-token
