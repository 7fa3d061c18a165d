{{- $claims := dict "-models" .Values.modelCache }}
{{- if include "quadtone.dataClaim" . }}
{{- if not (or .Values.batch.data.existingClaim .Values.batch.data.size) }}
{{- fail "a batch needs a volume for its outputs: give batch.data.size or batch.data.existingClaim, or a URL as batch.out" }}
{{- end }}
{{- $_ := set $claims "-data" .Values.batch.data }}
{{- else if eq .Values.mode "serve" }}
{{- $_ := set $claims "-state" (default dict .Values.state) }}
{{- end }}
{{- range $suffix, $claim := $claims }}
{{- if and $claim.size (not $claim.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "quadtone.metadata" (list $ $suffix) | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ $claim.accessMode }}]
  {{- with $claim.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $claim.size }}}
{{- end }}
{{- end }}
