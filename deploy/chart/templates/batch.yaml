{{- if eq .Values.mode "batch" }}
{{- $batch := .Values.batch }}
{{- $inBucket := contains "://" $batch.promptsFile }}
{{- if and $inBucket $batch.prompts }}
{{- fail "batch.promptsFile is a URL, so batch.prompts must be empty" }}
{{- end }}
{{- if not (or $batch.prompts $inBucket $batch.data.existingClaim) }}
{{- fail "a batch needs prompts: give batch.prompts, a URL as batch.promptsFile, or a batch.data.existingClaim that holds batch.promptsFile" }}
{{- end }}
{{- $prompts := ternary (print "/etc/quadtone/prompts" (ext $batch.promptsFile)) (include "quadtone.dataPath" $batch.promptsFile) (not (empty $batch.prompts)) }}
apiVersion: ray.io/v1
kind: RayJob
# A RayJob runs once. With a new name, each upgrade runs again and does what is left.
metadata: {{- include "quadtone.metadata" (list . (printf "-%d" .Release.Revision)) | nindent 2 }}
spec:
  {{- /* KubeRay pastes this into a shell command. The schema refuses $, which Kubernetes would expand even in quotes. */}}
  {{- $words := list "quadtone batch" $prompts "--out" (include "quadtone.dataPath" $batch.out) "--config /etc/quadtone/config.yaml" }}
  {{- range $batch.args }}{{ $words = append $words (replace "'" `'"'"'` . | squote) }}{{ end }}
  entrypoint: {{ join " " $words | quote }}
  backoffLimit: {{ $batch.retries }}
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    metadata:
      labels:
        {{- include "quadtone.selector" . | nindent 8 }}
        app.kubernetes.io/component: submitter
    spec:
      {{- include "quadtone.podBasics" . | nindent 6 }}
      restartPolicy: Never
      nodeSelector: {{ toJson .Values.head.nodeSelector }}
      tolerations: {{ toJson .Values.head.tolerations }}
      containers:
        - name: submitter
          {{- include "quadtone.containerBasics" . | nindent 10 }}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "1", memory: 1Gi}
  rayClusterSpec: {{- include "quadtone.cluster" . | nindent 4 }}
{{- end }}
