# Prometheus rules for every Quadtone that is scraped. The chart narrows each job!="" to its own release.
groups:
  - name: quadtone
    rules:
      - alert: QuadtoneGone
        expr: group by (job) (last_over_time(quadtone_ready{job!=""}[1d])) unless on (job) quadtone_ready{job!=""}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No server of {{ $labels.job }} answers Prometheus.
      - alert: QuadtoneNotReady
        expr: quadtone_ready{job!=""} == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: A stage has no replica, or the server is draining. `quadtone status` says which.
      - alert: QuadtoneRequestsFailing
        expr: |
          sum without (code) (rate(quadtone_requests_total{job!="", code=~"ABORTED|INTERNAL|UNAVAILABLE|UNKNOWN"}[10m]))
            / sum without (code) (rate(quadtone_requests_total{job!=""}[10m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests for {{ $labels.model }} fail through no fault of their callers. The log has each one.'
      - alert: QuadtoneRequestsRefused
        expr: |
          sum without (code) (rate(quadtone_requests_total{job!="", code="RESOURCE_EXHAUSTED"}[10m]))
            / sum without (code) (rate(quadtone_requests_total{job!=""}[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests for {{ $labels.model }} find no room in the queue or in memory.'
      - alert: QuadtoneQueueSlow
        expr: histogram_quantile(0.95, rate(quadtone_queue_seconds_bucket{job!="", priority!="low"}[10m])) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One in twenty {{ $labels.priority }}-priority requests for {{ $labels.model }} waits over a minute. Add replicas.
      - alert: QuadtoneReplicasMissing
        expr: quadtone_replicas{job!="", state="serving"} < ignoring (state) quadtone_replicas{job!="", state="desired"}
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.stage }} stage is short of replicas. Look for a pending pod or a failed load.
      - alert: QuadtoneModelFailed
        expr: quadtone_model_failed{job!=""} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The model {{ $labels.model }} failed to load. `quadtone status` says why.
      - alert: QuadtoneConfigRejected
        expr: quadtone_config_rejected{job!=""} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An edit of the config has not been applied. `quadtone status` says why.
      - alert: QuadtoneSwitchingTooMuch
        expr: |
          sum by (job, instance) (rate(quadtone_model_switch_seconds_sum{job!="", stage="denoise"}[10m]))
            / sum by (job, instance) (quadtone_replicas{job!="", stage=~"denoise.*", state="serving"} > 0) > 0.25
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Denoisers spend {{ $value | humanizePercentage }} of their time switching models. Add replicas, or raise model_cache_gib.
      - alert: QuadtoneRestarting
        expr: increase(quadtone_restarts_total{job!=""}[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.part }} part keeps being replaced.
      - alert: QuadtoneKeysFileBroken
        expr: quadtone_keys_file_broken{job!=""} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The keys file cannot be read, so changes to it do not apply. The log says why.
      - alert: QuadtoneResultsDown
        expr: quadtone_results_down{job!=""} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Jobs wait, because their results cannot be written to the bucket. The log says why.
