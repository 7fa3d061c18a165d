{{/* What every pod has, the job's submitter included. */}}
{{- define "quadtone.podBasics" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "quadtone.containerBasics" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{ toJson .Values.securityContext }}
{{- end }}

{{/* A head or worker group's start parameters and pod. Takes root, role, cpus, gpus and memory (in MiB). */}}
{{- define "quadtone.node" -}}
{{- $root := .root }}{{ $values := $root.Values }}{{ $name := include "quadtone.name" $root -}}
{{- $head := eq .role "head" }}{{ $serving := eq $values.mode "serve" }}{{ $gateway := and $head $serving -}}
{{- $section := ternary "head" "workers" $head }}{{ $own := get $values $section -}}
{{- $drain := ternary (int $values.config.drain_timeout) 0 $serving -}}
{{- $secrets := dict -}}
{{- range $volume, $secret := pick $values.secrets "tls" "keys" "callbacks" -}}
{{- if and $gateway $secret }}{{ $_ := set $secrets $volume $secret }}{{ end -}}
{{- end -}}
{{- if and $head $values.secrets.signing }}{{ $_ := set $secrets "signing" $values.secrets.signing }}{{ end -}}
{{- $cacheClaim := or $values.modelCache.existingClaim $values.modelCache.size -}}
{{- $store := include "quadtone.mebibytes" $values.ray.objectStore | atoi -}}
{{- $shared := include "quadtone.mebibytes" $own.sharedMemory | atoi -}}
{{- if lt $store 80 }}{{ fail "ray.objectStore must be at least 80Mi" }}{{ end -}}
{{- if ge $store $shared -}}
{{- fail (printf "ray.objectStore (%s) must be smaller than %s.sharedMemory (%s), which holds it" $values.ray.objectStore $section $own.sharedMemory) -}}
{{- end -}}
{{- if ge $shared (int .memory) -}}
{{- fail (printf "%s.sharedMemory (%s) must be smaller than the pod's memory (%dMi), which it counts against" $section $own.sharedMemory (int .memory)) -}}
{{- end -}}
{{- /* On CPUs a denoiser books all of its pod's cores, so the stages that share the pod get one more to book. */ -}}
{{- $extra := ternary 1 0 (and (eq $values.config.device "cpu") (eq $values.workers.layout "shared")) -}}
rayStartParams:
  num-cpus: {{ ternary 0 (add .cpus $extra) $head | quote }}
  num-gpus: {{ quote .gpus }}
  object-store-memory: {{ mul $store 1048576 | quote }}
template:
  metadata:
    labels:
      {{- include "quadtone.selector" $root | nindent 6 }}
      app.kubernetes.io/component: {{ .role }}
      {{- with $values.podLabels }}{{ toYaml . | nindent 6 }}{{ end }}
    annotations:
      checksum/config: {{ include "quadtone.configChecksum" $root | quote }}
      # KubeRay leaves tolerations out when it decides whether the pods have changed.
      checksum/tolerations: {{ toJson $own.tolerations | sha256sum | quote }}
      {{- if $gateway }}
      ray.io/overwrite-container-cmd: "true"
      {{- if $values.metrics.annotations }}
      prometheus.io/scrape: "true"
      prometheus.io/port: {{ include "quadtone.httpPort" . | quote }}
      {{- end }}
      {{- end }}
      {{- with $values.podAnnotations }}{{ toYaml . | nindent 6 }}{{ end }}
  spec:
    {{- include "quadtone.podBasics" $root | nindent 4 }}
    terminationGracePeriodSeconds: {{ add $drain 30 }}
    {{- range $key := list "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
    {{- with get $own $key }}
    {{ $key }}: {{ toJson . }}
    {{- end }}
    {{- end }}
    containers:
      - name: {{ .role }}
        {{- include "quadtone.containerBasics" $root | nindent 8 }}
        {{- if $gateway }}
        command: [bash, -ec]
        args:
          - |
            {{- include "quadtone.headScript" $root | nindent 12 }}
        {{- end }}
        {{- if $head }}
        ports:
          - {name: gcs-server, containerPort: 6379}
          - {name: dashboard, containerPort: 8265}
          {{- if $serving }}
          - {name: grpc, containerPort: {{ include "quadtone.grpcPort" . }}}
          - {name: gateway-http, containerPort: {{ include "quadtone.httpPort" . }}}
          {{- if $values.service.httpPort }}
          - {name: http, containerPort: {{ include "quadtone.apiPort" . }}}
          {{- end }}
          {{- end }}
        {{- end }}
        resources:
          {{- $resources := dict "cpu" (toString .cpus) "memory" (printf "%dMi" (int .memory)) }}
          {{- if .gpus }}{{ $_ := set $resources $values.workers.gpuResource (toString .gpus) }}{{ end }}
          limits: {{ toJson $resources }}
          {{- if and $values.modelCache.perPod (not $head) (not $cacheClaim) }}
          {{- $_ := set $resources "ephemeral-storage" $values.modelCache.perPod }}
          {{- end }}
          requests: {{ toJson $resources }}
        env:
          - {name: HOME, value: /home/quadtone}
          - {name: HF_HOME, value: /models/huggingface}
          - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
          - {name: RAY_worker_niceness, value: "0"}
          # After SIGTERM, a worker pod keeps its ranks until they are handed over, or the gateway has drained.
          - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ add $drain 15 | quote }}}
          {{- with $values.secrets.hubToken }}
          - name: HF_TOKEN
            valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
          {{- end }}
          {{- if $gateway }}
          - name: QUADTONE_TOKEN
            valueFrom: {secretKeyRef: {name: {{ include "quadtone.apiSecret" $root | quote }}, key: token}}
          {{- end }}
          {{- with $values.env }}{{ toYaml . | nindent 10 }}{{ end }}
        {{- if and $head $values.secrets.storage }}
        envFrom:
          - secretRef: {name: {{ quote $values.secrets.storage }}}
        {{- end }}
        # Only Ray's health can restart a pod, so a model may take any time to load.
        {{- $ray := "httpGet: {path: /api/healthz, port: 52365}, timeoutSeconds: 5" }}
        startupProbe: { {{- $ray }}, periodSeconds: 5, failureThreshold: 120}
        livenessProbe: { {{- $ray }}, periodSeconds: 10, failureThreshold: 12}
        {{- if $gateway }}
        readinessProbe: {httpGet: {path: /ready, port: gateway-http}, timeoutSeconds: 5, periodSeconds: 5}
        {{- else }}
        # KubeRay submits a job once its pods are ready, so this must not wait for Quadtone.
        readinessProbe: { {{- $ray }}, periodSeconds: 5}
        {{- end }}
        volumeMounts:
          - {name: shared-mem, mountPath: /dev/shm}
          - {name: models, mountPath: /models}
          {{- if $head }}
          {{- if include "quadtone.stateClaim" $root }}
          - {name: state, mountPath: /state}
          {{- end }}
          - {name: config, mountPath: /etc/quadtone}
          - {name: config, mountPath: /home/quadtone/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
          {{- if include "quadtone.dataClaim" $root }}
          - {name: data, mountPath: /data}
          {{- end }}
          # Whole folders, because Kubernetes never updates a file that is mounted by subPath.
          {{- range $volume, $_ := $secrets }}
          - {name: {{ $volume }}, mountPath: /etc/quadtone-{{ $volume }}, readOnly: true}
          {{- end }}
          {{- end }}
    volumes:
      - name: shared-mem
        emptyDir: {medium: Memory, sizeLimit: {{ $own.sharedMemory }}}
      - name: models
        {{- if $cacheClaim }}
        persistentVolumeClaim: {claimName: {{ $values.modelCache.existingClaim | default (print $name "-models") | quote }}}
        {{- else }}
        emptyDir: {}
        {{- end }}
      {{- if $head }}
      {{- with include "quadtone.stateClaim" $root }}
      - name: state
        persistentVolumeClaim: {claimName: {{ quote . }}}
      {{- end }}
      - name: config
        configMap: {name: {{ quote $name }}}
      {{- with include "quadtone.dataClaim" $root }}
      - name: data
        persistentVolumeClaim: {claimName: {{ quote . }}}
      {{- end }}
      {{- range $volume, $secret := $secrets }}
      - name: {{ $volume }}
        secret: {secretName: {{ quote $secret }}}
      {{- end }}
      {{- if $values.config.max_replicas }}
      # Only the autoscaler mounts this, so the gateway, which reads users' uploads, cannot call the Kubernetes API.
      - name: service-account
        projected:
          sources:
            - serviceAccountToken: {path: token}
            - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
      {{- end }}
      {{- end }}
{{- end }}
