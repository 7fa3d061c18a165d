{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $open := dict "8265" $policy.operator }}
{{- if eq .Values.mode "serve" }}
{{- $open = dict (include "quadtone.grpcPort" .) $policy.clients }}
{{- if .Values.service.httpPort }}
{{- $_ := set $open (include "quadtone.apiPort" .) $policy.clients }}
{{- end }}
{{- if or .Values.metrics.annotations .Values.metrics.podMonitor }}
{{- $_ := set $open (include "quadtone.httpPort" .) $policy.scrapers }}
{{- end }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "quadtone.metadata" (list . "") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "quadtone.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Ray, the stages and NCCL choose their ports as they start.
    - from:
        - podSelector:
            matchLabels: {{- include "quadtone.selector" . | nindent 14 }}
    {{- range $port, $peers := $open }}
    {{- /* A rule with no peers would admit everyone. */}}
    {{- if $peers }}
    - ports: [{port: {{ $port }}}]
      from: {{ toJson $peers }}
    {{- end }}
    {{- end }}
{{- end }}
