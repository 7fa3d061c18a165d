{{- if eq .Values.mode "serve" }}
{{- if .Values.metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "quadtone.metadata" (list . "") | nindent 2 }}
  {{- with .Values.metrics.podMonitorLabels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "quadtone.headSelector" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: gateway-http, path: /metrics}
{{- end }}
{{- if .Values.metrics.alerts }}
{{- if not .Values.metrics.podMonitor }}{{ fail "metrics.alerts needs metrics.podMonitor, whose job the rules select" }}{{ end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "quadtone.metadata" (list . "") | nindent 2 }}
  {{- with .Values.metrics.podMonitorLabels }}{{ toYaml . | nindent 4 }}{{ end }}
{{- /* Each release watches only itself. The Prometheus operator names a PodMonitor's job NAMESPACE/NAME. */}}
{{- $job := printf `job="%s/%s"` .Release.Namespace (include "quadtone.name" .) }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | replace `job!=""` $job | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "quadtone.metadata" (list . "-dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  {{- /* Grafana refuses two dashboards with one uid or title. */}}
  {{- $name := printf "%s.%s" .Release.Namespace (include "quadtone.name" .) }}
  {{- $own := dict "uid" (sha1sum $name) "title" (print "Quadtone " $name) }}
  {{ $name }}.json: {{ .Files.Get "monitoring/dashboard.json" | fromJson | merge $own | toJson | quote }}
{{- end }}
{{- end }}
