# Prometheus alerts. Add this file to `rule_files`. To test it:  promtool test rules deploy/alerts.test.yaml
groups:
  - name: wholeturn
    rules:
      - alert: WholeturnNoEngine
        expr: max by (job, instance, model_name) (wholeturn:engine_healthy) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No engine can generate. Open turns fail once --queue-timeout-s has passed.
      - alert: WholeturnEngineDown
        expr: wholeturn:engine_healthy{upstream!=""} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} has not come back."
      - alert: WholeturnEngineRestarts
        expr: increase(wholeturn:engine_restarts_total[1h]) > 3
        labels: {severity: warning}
        annotations:
          summary: An engine keeps dying.
      - alert: WholeturnRequestCrashesEngines
        expr: sum by (model_name) (increase(wholeturn:endings_total{cause="crashes_engine"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A request has crashed engines, and is refused. The log has its id.
      - alert: WholeturnRequestsFail
        expr: >-
          sum by (model_name) (rate(wholeturn:endings_total{cause=~"engine_.*|generation_fault|internal_error"}[5m]))
          / sum by (model_name) (rate(wholeturn:endings_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of answers end in a fault of the server's.
      - alert: WholeturnLongQueue
        expr: >-
          histogram_quantile(0.9, sum by (model_name, le) (rate(vllm:request_queue_time_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of requests wait over 10 s for a place. Add engines.
      - alert: WholeturnMasksIgnored
        expr: sum by (model_name) (increase(wholeturn:illegal_tokens_total[15m])) > 10
        labels: {severity: warning}
        annotations:
          summary: An engine writes tokens that its masks forbid. Suspect NaNs or a faulty GPU.
