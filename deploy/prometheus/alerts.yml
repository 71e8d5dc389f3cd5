# Each expression is a quantity and then a threshold, which is the part to tune. Tests: promtool test rules alerts_test.yml
groups:
  - name: outrider
    rules:
      - alert: OutriderDown
        # /metrics answers 503 while the model loads, so allow for the slowest start.
        expr: up{job="outrider"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. Check its log, --metrics, and the key of the scrape."

      - alert: OutriderStalled
        expr: outrider_stalled_seconds > 120
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has work and finishes no step. Restart it, and look for Xid in the kernel's log."

      - alert: OutriderRestarting
        expr: changes(outrider_start_time_seconds[30m]) >= 3
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in 30 minutes. Its log gives the cause."

      - alert: OutriderServerErrors
        expr: >-
          sum without (route, code) (rate(outrider_http_responses_total{code=~"5..", route!~".*/health|/status"}[5m]))
          / sum without (route, code) (rate(outrider_http_responses_total{route!~".*/health|/status"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} answers {{ $value | humanizePercentage }} of its requests with a 5xx."

      - alert: OutriderFellBackToCpu
        expr: outrider_cpu_fallback == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} found no usable GPU. Run `outrider inspect gpu`, or pass -ngl 0 if that is meant."

      - alert: OutriderMemoryShort
        expr: outrider_memory_short == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} admits nothing, since other processes have taken the host's memory."

      - alert: OutriderOverBudget
        # Only the host's figure is of this process alone; a GPU's counts the card's other users too.
        expr: outrider_memory_measured_bytes{pool="host"} / outrider_memory_budget_bytes{pool="host"} > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds {{ $value | humanizePercentage }} of its budget of host memory."

      - alert: OutriderRefusing
        expr: rate(outrider_refusals_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses requests, since its queue is full. Add a replica, or raise -np."

      - alert: OutriderPausing
        expr: increase(outrider_pauses_total[5m]) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps pausing sequences for lack of context. Raise -c, or lower -np."

      - alert: OutriderLongQueue
        expr: histogram_quantile(0.95, rate(outrider_queue_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps requests queued for long. Add a replica, or raise -np and -c."

      - alert: OutriderSlowFirstToken
        expr: histogram_quantile(0.95, rate(outrider_time_to_first_token_seconds_bucket[5m])) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is slow to start replies. Check its queue, its cache hits and its GPU layers."
