# For `promtool test rules`. Each case has a job that must alert and one that must not.
rule_files: [../../deploy/chart/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'quadtone_ready{job="gone", instance="a"}', values: 1x5 stale}
      - {series: 'quadtone_ready{job="moved", instance="a"}', values: 1x5 stale}
      - {series: 'quadtone_ready{job="moved", instance="b"}', values: _x7 0x10 1x30}
      - {series: 'quadtone_ready{job="stuck", instance="a"}', values: 0x40}
    alert_rule_test:
      - {alertname: QuadtoneNotReady, eval_time: 14m, exp_alerts: []}
      - alertname: QuadtoneGone
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: gone, severity: critical}
            exp_annotations: {summary: No server of gone answers Prometheus.}
      - alertname: QuadtoneNotReady
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: stuck, instance: a, severity: critical}
            exp_annotations: {summary: 'A stage has no replica, or the server is draining. `quadtone status` says which.'}

  - interval: 1m
    input_series:
      - {series: 'quadtone_requests_total{job="failing", model="flux", code="OK"}', values: 0+9x30}
      - {series: 'quadtone_requests_total{job="failing", model="flux", code="INTERNAL"}', values: 0+1x30}
      - {series: 'quadtone_requests_total{job="failing", model="sound", code="OK"}', values: 0+900x30}
      - {series: 'quadtone_requests_total{job="full", model="flux", code="OK"}', values: 0+3x30}
      - {series: 'quadtone_requests_total{job="full", model="flux", code="RESOURCE_EXHAUSTED"}', values: 0+1x30}
      - {series: 'quadtone_requests_total{job="misused", code="INVALID_ARGUMENT"}', values: 0+98x30}
      - {series: 'quadtone_requests_total{job="misused", code="INTERNAL"}', values: 0+1x30}
      - {series: 'quadtone_requests_total{job="misused", code="RESOURCE_EXHAUSTED"}', values: 0+1x30}
      - {series: 'quadtone_requests_total{job="idle", code="INTERNAL"}', values: 7x30}
    alert_rule_test:
      - alertname: QuadtoneRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: failing, model: flux, severity: critical}
            exp_annotations: {summary: 10% of requests for flux fail through no fault of their callers. The log has each one.}
      - alertname: QuadtoneRequestsRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: full, model: flux, severity: warning}
            exp_annotations: {summary: 25% of requests for flux find no room in the queue or in memory.}

  - interval: 1m
    input_series:
      - {series: 'quadtone_queue_seconds_bucket{job="slow", model="flux", priority="normal", le="60.0"}', values: 0+8x30}
      - {series: 'quadtone_queue_seconds_bucket{job="slow", model="flux", priority="normal", le="120.0"}', values: 0+10x30}
      - {series: 'quadtone_queue_seconds_bucket{job="slow", model="flux", priority="normal", le="+Inf"}', values: 0+10x30}
      - {series: 'quadtone_queue_seconds_bucket{job="batch", priority="low", le="60.0"}', values: 0x30}
      - {series: 'quadtone_queue_seconds_bucket{job="batch", priority="low", le="120.0"}', values: 0+10x30}
      - {series: 'quadtone_queue_seconds_bucket{job="batch", priority="low", le="+Inf"}', values: 0+10x30}
      - {series: 'quadtone_queue_seconds_bucket{job="batch", priority="high", le="60.0"}', values: 0+10x30}
      - {series: 'quadtone_queue_seconds_bucket{job="batch", priority="high", le="+Inf"}', values: 0+10x30}
    alert_rule_test:
      - alertname: QuadtoneQueueSlow
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: slow, model: flux, priority: normal, severity: warning}
            exp_annotations: {summary: One in twenty normal-priority requests for flux waits over a minute. Add replicas.}

  - interval: 1m
    input_series:
      - {series: 'quadtone_replicas{job="short", stage="denoise", state="desired"}', values: 4x30}
      - {series: 'quadtone_replicas{job="short", stage="denoise", state="serving"}', values: 3x30}
      - {series: 'quadtone_replicas{job="grown", stage="denoise", state="desired"}', values: 4x30}
      - {series: 'quadtone_replicas{job="grown", stage="denoise", state="serving"}', values: 3x10 4x20}
      - {series: 'quadtone_replicas{job="grown", stage="denoise", state="busy"}', values: 0x30}
      - {series: 'quadtone_restarts_total{job="looping", part="denoise"}', values: 1+1x30}
      - {series: 'quadtone_restarts_total{job="healed", part="denoise"}', values: 9x10 10x20}
      - {series: 'quadtone_keys_file_broken{job="typo"}', values: 1x30}
      - {series: 'quadtone_keys_file_broken{job="mended"}', values: 1x20 0x10}
      - {series: 'quadtone_results_down{job="outage"}', values: 1x30}
      - {series: 'quadtone_results_down{job="blip"}', values: 0x22 1x8}
    alert_rule_test:
      - alertname: QuadtoneResultsDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: outage, severity: critical}
            exp_annotations: {summary: 'Jobs wait, because their results cannot be written to the bucket. The log says why.'}
      - alertname: QuadtoneReplicasMissing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: short, stage: denoise, severity: warning}
            exp_annotations: {summary: The denoise stage is short of replicas. Look for a pending pod or a failed load.}
      - alertname: QuadtoneRestarting
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: looping, part: denoise, severity: warning}
            exp_annotations: {summary: The denoise part keeps being replaced.}
      - alertname: QuadtoneKeysFileBroken
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: typo, severity: warning}
            exp_annotations: {summary: 'The keys file cannot be read, so changes to it do not apply. The log says why.'}

  - interval: 1m
    input_series:
      - {series: 'quadtone_model_failed{job="some", model="broken"}', values: 1x60}
      - {series: 'quadtone_model_failed{job="some", model="mended"}', values: 1x20 0x40}
      - {series: 'quadtone_config_rejected{job="typo"}', values: 1x60}
      - {series: 'quadtone_config_rejected{job="mended"}', values: 1x20 0x40}
      - {series: 'quadtone_model_switch_seconds_sum{job="crowded", stage="denoise", source="host"}', values: 0+15x60}
      - {series: 'quadtone_model_switch_seconds_sum{job="crowded", stage="denoise", source="files"}', values: 0+45x60}
      - {series: 'quadtone_replicas{job="crowded", stage="denoise", state="serving"}', values: 2x60}
      - {series: 'quadtone_model_switch_seconds_sum{job="roomy", stage="denoise", source="host"}', values: 0+60x60}
      - {series: 'quadtone_replicas{job="roomy", stage="denoise", state="serving"}', values: 2x60}
      - {series: 'quadtone_replicas{job="roomy", stage="denoise-tp2", state="serving"}', values: 6x60}
    alert_rule_test:
      - alertname: QuadtoneModelFailed
        eval_time: 50m
        exp_alerts:
          - exp_labels: {job: some, model: broken, severity: critical}
            exp_annotations: {summary: 'The model broken failed to load. `quadtone status` says why.'}
      - alertname: QuadtoneConfigRejected
        eval_time: 50m
        exp_alerts:
          - exp_labels: {job: typo, severity: warning}
            exp_annotations: {summary: 'An edit of the config has not been applied. `quadtone status` says why.'}
      - alertname: QuadtoneSwitchingTooMuch
        eval_time: 50m
        exp_alerts:
          - exp_labels: {job: crowded, severity: warning}
            exp_annotations: {summary: 'Denoisers spend 50% of their time switching models. Add replicas, or raise model_cache_gib.'}
