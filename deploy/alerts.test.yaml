rule_files: [alerts.yaml]
tests:
  - name: one engine of two is no outage, and both are
    interval: 1m
    input_series:
      - {series: 'wholeturn:engine_healthy{model_name="m",upstream="a"}', values: 0x20}
      - {series: 'wholeturn:engine_healthy{model_name="m",upstream="b"}', values: 1x9 0x10}
    alert_rule_test:
      - {eval_time: 8m, alertname: WholeturnNoEngine}
      - eval_time: 14m
        alertname: WholeturnNoEngine
        exp_alerts:
          - exp_labels: {severity: critical, model_name: m}
            exp_annotations:
              summary: No engine can generate. Open turns fail once --queue-timeout-s has passed.
  - name: only the server's own faults count
    interval: 1m
    input_series:
      - {series: 'wholeturn:endings_total{model_name="m",cause="stop"}', values: 0+100x30}
      - {series: 'wholeturn:endings_total{model_name="m",cause="cancelled"}', values: 0+50x30}
      - {series: 'wholeturn:endings_total{model_name="m",cause="engine_unavailable"}', values: 0x15 0+10x15}
    alert_rule_test:
      - {eval_time: 14m, alertname: WholeturnRequestsFail}
      - eval_time: 28m
        alertname: WholeturnRequestsFail
        exp_alerts:
          - exp_labels: {severity: critical, model_name: m}
            exp_annotations:
              summary: Over 1% of answers end in a fault of the server's.
