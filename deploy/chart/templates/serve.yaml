{{- if eq .Values.mode "serve" }}
apiVersion: ray.io/v1
kind: RayCluster
metadata: {{- include "quadtone.metadata" (list . "") | nindent 2 }}
spec:
  upgradeStrategy: {type: Recreate}
  {{- include "quadtone.cluster" . | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "quadtone.metadata" (list . "") | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "quadtone.headSelector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.service.port }}, targetPort: grpc}
    {{- with .Values.service.httpPort }}
    - {name: http, port: {{ . }}, targetPort: http}
    {{- end }}
{{- if not .Values.secrets.apiToken }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "quadtone.metadata" (list . "-api-token") | nindent 2 }}
data:
  {{- /* An upgrade keeps the token that clients already have. */}}
  {{- $existing := lookup "v1" "Secret" .Release.Namespace (include "quadtone.apiSecret" .) }}
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $existing | quote }}
{{- end }}
{{- end }}
