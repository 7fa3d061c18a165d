{{/* `helm upgrade --reuse-values` takes no defaults from a newer chart, so a value that is added must work when absent. */}}

{{/* KubeRay allows a RayJob 47 characters, and the job's name adds the revision. */}}
{{- define "quadtone.name" -}}
{{- if or (gt (len .Release.Name) 40) (not (regexMatch "^[a-z][a-z0-9-]*$" .Release.Name)) -}}
{{- fail "the release name must start with a letter, have no dots, and be at most 40 characters long" -}}
{{- end -}}
{{ .Release.Name }}
{{- end }}

{{/* Not app.kubernetes.io/name, which KubeRay sets on its pods and selects by. */}}
{{- define "quadtone.selector" -}}
app.kubernetes.io/part-of: quadtone
app.kubernetes.io/instance: {{ include "quadtone.name" . | quote }}
{{- end }}

{{- define "quadtone.headSelector" -}}
{{ include "quadtone.selector" . }}
app.kubernetes.io/component: head
{{- end }}

{{/* Takes the root and a suffix for the name. */}}
{{- define "quadtone.metadata" -}}
{{- $root := first . -}}
name: {{ printf "%s%s" (include "quadtone.name" $root) (last .) | quote }}
labels:
  {{- include "quadtone.selector" $root | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  helm.sh/chart: {{ $root.Chart.Name }}-{{ $root.Chart.Version }}
{{- end }}

{{/* Below the ephemeral range, where Ray's own connections could take them first. */}}
{{- define "quadtone.grpcPort" }}9051{{ end }}
{{- define "quadtone.httpPort" }}9090{{ end }}
{{- define "quadtone.apiPort" }}9080{{ end }}

{{/* The claim for the server's state, if it has one. */}}
{{- define "quadtone.stateClaim" -}}
{{- if and (eq .Values.mode "serve") (or (.Values.state).existingClaim (.Values.state).size) -}}
{{ .Values.state.existingClaim | default (printf "%s-state" (include "quadtone.name" .)) }}
{{- end -}}
{{- end }}

{{/* The claim for a batch's files, if it has one. A batch that writes to a bucket gets no new claim. */}}
{{- define "quadtone.dataClaim" -}}
{{- $batch := .Values.batch -}}
{{- if and (eq .Values.mode "batch") (or $batch.data.existingClaim (not (contains "://" $batch.out))) -}}
{{ $batch.data.existingClaim | default (printf "%s-data" (include "quadtone.name" .)) }}
{{- end -}}
{{- end }}

{{/* Takes a batch's path on its volume, or a URL. */}}
{{- define "quadtone.dataPath" -}}
{{ ternary . (print "/data/" .) (contains "://" .) }}
{{- end }}

{{- define "quadtone.apiSecret" -}}
{{ .Values.secrets.apiToken | default (printf "%s-api-token" (include "quadtone.name" .)) }}
{{- end }}

{{- define "quadtone.mebibytes" -}}
{{ mul (regexFind "^[0-9]+" . | atoi) (ternary 1024 1 (hasSuffix "Gi" .)) }}
{{- end }}

{{/* Of one replica. Takes the stage's values. */}}
{{- define "quadtone.ranks" -}}
{{ mul .tp (default 1 .sp) (ternary 2 1 (default false .cfg_parallel)) }}
{{- end }}

{{/* The stages that have pods of their own. */}}
{{- define "quadtone.groups" -}}
{{ ternary "denoise" "encode denoise decode" (eq .Values.workers.layout "shared") }}
{{- end }}

{{- define "quadtone.config" -}}
{{- $stages := deepCopy .Values.stages -}}
{{- range $name := list "encode" "decode" -}}
  {{- $stage := get $stages $name -}}
  {{- if ne (int $stage.tp) (include "quadtone.ranks" $stage | atoi) -}}
    {{- fail (printf "stages.%s takes only tp: sp and cfg_parallel divide the denoiser" $name) -}}
  {{- end -}}
  {{- if not $stage.replicas -}}
    {{- fail (printf "stages.%s.replicas cannot be 0; with stages.denoise.replicas=0, every stage starts on demand" $name) -}}
  {{- end -}}
{{- end -}}
{{- if lt (int (default $stages.denoise.replicas .Values.config.max_replicas)) (int $stages.denoise.replicas) -}}
  {{- fail "config.max_replicas is below stages.denoise.replicas" -}}
{{- end -}}
{{- /* Stated, so that each replica takes the pod that is sized for it. None of this may follow the replica counts. */ -}}
{{- $shared := eq .Values.workers.layout "shared" -}}
{{- range $name, $stage := $stages -}}
  {{- $guest := and $shared (ne $name "denoise") -}}
  {{- if not $shared }}{{ $_ := set $stage "node_group" $name }}{{ end -}}
  {{- if eq $.Values.config.device "cpu" -}}
    {{- if not $guest }}{{ $_ := set $stage "cpus" $.Values.workers.cpusPerRank }}{{ end -}}
  {{- else if not $guest -}}
    {{- $_ := set $stage "gpu_share" (ternary 0.6 1 $shared) -}}
  {{- else if gt (int $stage.tp) (include "quadtone.ranks" $stages.denoise | atoi) -}}
    {{- fail (printf "stages.%s.tp is above the denoiser's ranks, so it cannot share those GPUs; set workers.layout=separate" $name) -}}
  {{- else -}}
    {{- /* A share books no memory. The smallest lets the most replicas in, and they spread over the GPUs. */ -}}
    {{- $_ := set $stage "gpu_share" 0.01 -}}
  {{- end -}}
{{- end -}}
{{- $own := dict "stages" $stages "wait_for_resources" true -}}
{{- if eq .Values.mode "serve" -}}
  {{- $_ := set $own "host" "0.0.0.0" -}}
  {{- $_ = set $own "port" (include "quadtone.grpcPort" . | atoi) -}}
  {{- $_ = set $own "metrics_port" (include "quadtone.httpPort" . | atoi) -}}
  {{- $_ = set $own "watch_config" true -}}
  {{- if .Values.secrets.keys }}{{ $_ = set $own "keys_file" "/etc/quadtone-keys/keys.yaml" }}{{ end -}}
  {{- if .Values.service.httpPort }}{{ $_ = set $own "http_port" (include "quadtone.apiPort" . | atoi) }}{{ end -}}
  {{- if include "quadtone.stateClaim" . -}}
    {{- $_ = set $own "state_dir" "/state" -}}
  {{- else -}}
    {{- /* The default folder would end with the pod, and the jobs that a drain had left in it. */ -}}
    {{- $_ = set $own "keep_state" false -}}
  {{- end -}}
  {{- if .Values.secrets.tls -}}
    {{- $_ = set $own "tls_cert" "/etc/quadtone-tls/tls.crt" -}}
    {{- $_ = set $own "tls_key" "/etc/quadtone-tls/tls.key" -}}
  {{- end -}}
{{- end -}}
{{- if .Values.secrets.signing -}}
  {{- $_ := set $own "sign_cert" "/etc/quadtone-signing/tls.crt" -}}
  {{- $_ = set $own "sign_key" "/etc/quadtone-signing/tls.key" -}}
{{- end -}}
{{- range concat (keys $own) (list "tp" "sp" "cfg_parallel" "encoder_tp" "decoder_tp" "replicas" "ray_address" "token_file" "keys_file" "tls_cert" "tls_key" "sign_cert" "sign_key" "http_port" "state_dir" "keep_state") -}}
  {{- if hasKey $.Values.config . -}}
    {{- fail (printf "config.%s is set by the chart; use its stages, service, state and secrets values" .) -}}
  {{- end -}}
{{- end -}}
{{- $given := omit .Values.config "models" "callbacks" -}}
{{- if and .Values.config.callbacks (eq .Values.mode "serve") -}}
  {{- if or (not .Values.secrets.callbacks) (hasKey .Values.config.callbacks "secret_file") -}}
    {{- fail "config.callbacks takes only allow, and needs secrets.callbacks to sign them" -}}
  {{- end -}}
  {{- $_ := set $given "callbacks" (merge (dict "secret_file" "/etc/quadtone-callbacks/secret") .Values.config.callbacks) -}}
{{- end -}}
{{- with include "quadtone.models" . | fromJsonArray -}}
  {{- if eq $given.model "demo" }}{{ $given = omit $given "model" }}{{ end -}}
  {{- range $key := list "model" "revision" "component" "lora" "aliases" "defaults" -}}
    {{- if hasKey $given $key -}}
      {{- fail (printf "config.%s describes one model; put it in an entry of config.models" $key) -}}
    {{- end -}}
  {{- end -}}
  {{- range $entry := . -}}
    {{- $ranks := include "quadtone.shape" (list $ "denoise" $entry) | fromJson | include "quadtone.ranks" | atoi -}}
    {{- range $name := list "encode" "decode" -}}
      {{- $guestRanks := int (include "quadtone.shape" (list $ $name $entry) | fromJson).tp -}}
      {{- if and $shared (eq $given.device "cuda") (gt $guestRanks $ranks) -}}
        {{- fail (printf "the %s stage of %s has more ranks than its denoiser, so it cannot share those GPUs; set workers.layout=separate" $name $entry.name) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := set $own "models" . -}}
{{- end -}}
{{ merge $own $given | toYaml }}
{{- end }}

{{/* Of the settings that need a restart. The server rereads the models and the replica counts as it runs. */}}
{{- define "quadtone.configChecksum" -}}
{{- $config := omit (include "quadtone.config" . | fromYaml) "max_replicas" "models" -}}
{{- range $config.stages }}{{ $_ := unset . "replicas" }}{{ end -}}
{{ toJson $config | sha256sum }}
{{- end }}
