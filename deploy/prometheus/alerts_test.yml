# promtool test rules alerts_test.yml
# In each test the instance "bad" fires the alert, though not at once, and "good" never does.
rule_files: [alerts.yml]

tests:
  - name: OutriderDown; a start that takes four minutes is no fault
    interval: 1m
    input_series:
      - {series: 'up{instance="bad", job="outrider"}', values: 0x10}
      - {series: 'up{instance="good", job="outrider"}', values: 0x3 1x6}
    alert_rule_test:
      - {alertname: OutriderDown, eval_time: 4m, exp_alerts: []}
      - alertname: OutriderDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: bad, job: outrider, severity: critical}
            exp_annotations:
              summary: "bad cannot be scraped. Check its log, --metrics, and the key of the scrape."

  - name: OutriderStalled; a long step is no stall
    interval: 1m
    input_series:
      - {series: 'outrider_stalled_seconds{instance="bad"}', values: 0+60x10}
      - {series: 'outrider_stalled_seconds{instance="good"}', values: 90x10}
    alert_rule_test:
      - {alertname: OutriderStalled, eval_time: 3m, exp_alerts: []}
      - alertname: OutriderStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "bad has work and finishes no step. Restart it, and look for Xid in the kernel's log."

  - name: OutriderRestarting; one restart is no loop
    interval: 1m
    input_series:
      - {series: 'outrider_start_time_seconds{instance="bad"}', values: 1 1 2 2 3 3 4 4 4}
      - {series: 'outrider_start_time_seconds{instance="good"}', values: 1 1 2 2 2 2 2 2 2}
    alert_rule_test:
      - {alertname: OutriderRestarting, eval_time: 5m, exp_alerts: []}
      - alertname: OutriderRestarting
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "bad has restarted 3 times in 30 minutes. Its log gives the cause."

  - name: OutriderServerErrors; probes neither hide errors nor count as errors
    interval: 1m
    input_series:
      - {series: 'outrider_http_responses_total{instance="bad", route="/completion", code="500"}', values: 0+10x20}
      - {series: 'outrider_http_responses_total{instance="bad", route="/completion", code="200"}', values: 0+90x20}
      - {series: 'outrider_http_responses_total{instance="bad", route="/health", code="200"}', values: 0+900x20}
      - {series: 'outrider_http_responses_total{instance="bad", route="/health", code="503"}', values: 0x20}
      - {series: 'outrider_http_responses_total{instance="good", route="/completion", code="500"}', values: 0+1x20}
      - {series: 'outrider_http_responses_total{instance="good", route="/completion", code="200"}', values: 0+99x20}
      - {series: 'outrider_http_responses_total{instance="good", route="/health", code="200"}', values: 0x20}
      - {series: 'outrider_http_responses_total{instance="good", route="/health", code="503"}', values: 0+900x20}
    alert_rule_test:
      - {alertname: OutriderServerErrors, eval_time: 4m, exp_alerts: []}
      - alertname: OutriderServerErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "bad answers 10% of its requests with a 5xx."

  - name: OutriderFellBackToCpu; -ngl 0 is no fallback
    interval: 1m
    input_series:
      - {series: 'outrider_cpu_fallback{instance="bad"}', values: 1x5}
      - {series: 'outrider_cpu_fallback{instance="good"}', values: 0x5}
    alert_rule_test:
      - {alertname: OutriderFellBackToCpu, eval_time: 0m, exp_alerts: []}
      - alertname: OutriderFellBackToCpu
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "bad found no usable GPU. Run `outrider inspect gpu`, or pass -ngl 0 if that is meant."

  - name: OutriderMemoryShort; a brief shortage passes
    interval: 1m
    input_series:
      - {series: 'outrider_memory_short{instance="bad"}', values: 1x5}
      - {series: 'outrider_memory_short{instance="good"}', values: 0 0 0 1 0 0}
    alert_rule_test:
      - {alertname: OutriderMemoryShort, eval_time: 1m, exp_alerts: []}
      - alertname: OutriderMemoryShort
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "bad admits nothing, since other processes have taken the host's memory."

  - name: OutriderOverBudget; others on the card do not count
    interval: 1m
    input_series:
      - {series: 'outrider_memory_measured_bytes{instance="bad", pool="host"}', values: 120x10}
      - {series: 'outrider_memory_budget_bytes{instance="bad", pool="host"}', values: 100x10}
      - {series: 'outrider_memory_measured_bytes{instance="bad", pool="cuda:0"}', values: 50x10}
      - {series: 'outrider_memory_budget_bytes{instance="bad", pool="cuda:0"}', values: 100x10}
      - {series: 'outrider_memory_measured_bytes{instance="good", pool="host"}', values: 99x10}
      - {series: 'outrider_memory_budget_bytes{instance="good", pool="host"}', values: 100x10}
      - {series: 'outrider_memory_measured_bytes{instance="good", pool="cuda:0"}', values: 150x10}
      - {series: 'outrider_memory_budget_bytes{instance="good", pool="cuda:0"}', values: 100x10}
    alert_rule_test:
      - {alertname: OutriderOverBudget, eval_time: 4m, exp_alerts: []}
      - alertname: OutriderOverBudget
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: bad, pool: host, severity: warning}
            exp_annotations:
              summary: "bad holds 120% of its budget of host memory."

  - name: OutriderRefusing; one burst passes
    interval: 1m
    input_series:
      - {series: 'outrider_refusals_total{instance="bad"}', values: 0+5x20}
      - {series: 'outrider_refusals_total{instance="good"}', values: 0 0 50x18}
    alert_rule_test:
      - {alertname: OutriderRefusing, eval_time: 4m, exp_alerts: []}
      - alertname: OutriderRefusing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "bad refuses requests, since its queue is full. Add a replica, or raise -np."

  - name: OutriderPausing; rare pauses are the design
    interval: 1m
    input_series:
      - {series: 'outrider_pauses_total{instance="bad"}', values: 0+4x40}
      - {series: 'outrider_pauses_total{instance="good"}', values: 0+0.5x40}
    alert_rule_test:
      - {alertname: OutriderPausing, eval_time: 10m, exp_alerts: []}
      - alertname: OutriderPausing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "bad keeps pausing sequences for lack of context. Raise -c, or lower -np."

  - name: OutriderLongQueue; one slow request in a hundred passes
    interval: 1m
    input_series:
      - {series: 'outrider_queue_seconds_bucket{instance="bad", le="10"}', values: 0x40}
      - {series: 'outrider_queue_seconds_bucket{instance="bad", le="20"}', values: 0+100x40}
      - {series: 'outrider_queue_seconds_bucket{instance="bad", le="+Inf"}', values: 0+100x40}
      - {series: 'outrider_queue_seconds_bucket{instance="good", le="10"}', values: 0+99x40}
      - {series: 'outrider_queue_seconds_bucket{instance="good", le="20"}', values: 0+99x40}
      - {series: 'outrider_queue_seconds_bucket{instance="good", le="+Inf"}', values: 0+100x40}
    alert_rule_test:
      - {alertname: OutriderLongQueue, eval_time: 8m, exp_alerts: []}
      - alertname: OutriderLongQueue
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "bad keeps requests queued for long. Add a replica, or raise -np and -c."

  - name: OutriderSlowFirstToken; one slow request in a hundred passes
    interval: 1m
    input_series:
      - {series: 'outrider_time_to_first_token_seconds_bucket{instance="bad", le="30"}', values: 0x40}
      - {series: 'outrider_time_to_first_token_seconds_bucket{instance="bad", le="60"}', values: 0+100x40}
      - {series: 'outrider_time_to_first_token_seconds_bucket{instance="bad", le="+Inf"}', values: 0+100x40}
      - {series: 'outrider_time_to_first_token_seconds_bucket{instance="good", le="30"}', values: 0+99x40}
      - {series: 'outrider_time_to_first_token_seconds_bucket{instance="good", le="60"}', values: 0+99x40}
      - {series: 'outrider_time_to_first_token_seconds_bucket{instance="good", le="+Inf"}', values: 0+100x40}
    alert_rule_test:
      - {alertname: OutriderSlowFirstToken, eval_time: 8m, exp_alerts: []}
      - alertname: OutriderSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "bad is slow to start replies. Check its queue, its cache hits and its GPU layers."
