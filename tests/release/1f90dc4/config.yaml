format_version: 1
model: demo-dense
revision: main
component: {vae: acme/vae}
quantization: {transformer: fp8, text_encoder: mxfp4}
quantize_rest: fp8
ignore: [proj_out]
activations: 8
backend: reference
lora: [ink=acme/ink/ink.safetensors, acme/wash]
offload: layers
attention: fp8
compile: true
dtype: bf16
device: cpu
ray_address: auto
wait_for_resources: true
tp: 2
encoder_tp: 2
replicas: 3
stages:
  encode: {gpu_share: 0.5, cpus: 2}
  decode: {replicas: 2, tp: 1}
host: 0.0.0.0
port: 9051
metrics_port: 9090
token_file: /etc/quadtone/token
tls_cert: /etc/quadtone/tls.crt
tls_key: /etc/quadtone/tls.key
tls_ca: /etc/quadtone/ca.crt
allow_unauthenticated: true
log_prompts: true
max_queue: 8
max_tries: 2
warm_up: false
heartbeat_timeout: 30
load_timeout: 3600
stall_timeout: 900
send_timeout: 60
drain_timeout: 120
