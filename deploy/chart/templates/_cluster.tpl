{{- define "quadtone.cluster" -}}
rayVersion: {{ quote .Values.ray.version }}
authOptions:
  mode: token
  {{- with .Values.secrets.rayToken }}
  secretName: {{ quote . }}
  {{- end }}
headGroupSpec:
  {{- if eq .Values.mode "serve" }}
  # The head is not ready until the model is, and the workers must find it before then.
  headService:
    spec: {clusterIP: None, publishNotReadyAddresses: true}
  {{- end }}
  {{- $memory := include "quadtone.mebibytes" .Values.head.memory }}
  {{- include "quadtone.node" (dict "root" . "role" "head" "cpus" (int .Values.head.cpus) "gpus" 0 "memory" $memory) | nindent 2 }}
workerGroupSpecs:
  {{- range $name := include "quadtone.groups" . | splitList " " }}
  {{- $stage := get $.Values.stages $name }}{{ $ranks := include "quadtone.ranks" $stage | atoi }}{{ $workers := $.Values.workers }}
  - groupName: {{ $name }}
    replicas: {{ $stage.replicas }}
    minReplicas: {{ $stage.replicas }}
    maxReplicas: {{ $stage.replicas }}
    {{- $gpus := ternary $ranks 0 (eq $.Values.config.device "cuda") }}
    {{- $memory := mul $ranks (include "quadtone.mebibytes" $workers.memoryPerRank) }}
    {{- include "quadtone.node" (dict "root" $ "role" "worker" "cpus" (mul $ranks $workers.cpusPerRank) "gpus" $gpus "memory" $memory) | nindent 4 }}
  {{- end }}
{{- end }}

{{/*
Ray runs in the background and Quadtone is the container's main process. So SIGTERM reaches only Quadtone, which
drains while Ray is still up. It starts once every worker pod has joined: placed any sooner, a small stage could take
a GPU from the only pod that a wide one fits in.
*/}}
{{- define "quadtone.headScript" -}}
{{- $pods := 0 -}}
{{- range include "quadtone.groups" . | splitList " " }}{{ $pods = add $pods (get $.Values.stages .).replicas }}{{ end -}}
trap 'exit 143' TERM
ulimit -n 65536 || true
eval "${KUBERAY_GEN_RAY_START_CMD/--block/}"
echo "Waiting for {{ $pods }} worker pods"
python -c '
import ray, time
ray.init("auto")
while sum(node["Alive"] for node in ray.nodes()) <= {{ $pods }}:
    time.sleep(1)
' &
wait $!
exec quadtone serve --ray-address auto --config /etc/quadtone/config.yaml
{{- end }}
