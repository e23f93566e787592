groups:
  - name: cake
    rules:
      - alert: CakeNotReady
        expr: cake_ready == 0
        for: 15m # A first download of the weights may take that long.
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} serves no requests. Its /status says what it waits for."
      - alert: CakeUnreachable
        expr: up{job=~"cake-.+"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer on /metrics."
      - alert: CakeRequestsFail
        expr: >-
          sum by (namespace, instance) (rate(gen_ai_server_request_duration_seconds_count{error_type=~"5..|generation_failed|not_ready|queue_full"}[5m]))
          / sum by (namespace, instance) (rate(gen_ai_server_request_duration_seconds_count[5m]))
          > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.instance }} fail."
      - alert: CakeRequestsWait
        expr: cake_requests{state="waiting"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.instance }} never empties. Raise concurrency or replicas."
      - alert: CakeGatewayRequestsFail
        expr: >-
          sum by (namespace, model) (rate(cake_gateway_responses_total{outcome=~"5..|not_ready|queue_full|master_lost|cannot_resume|request_crashed_master"}[5m]))
          / sum by (namespace, model) (rate(cake_gateway_responses_total[5m]))
          > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail at its gateway."
      - alert: CakeFailsOverOften
        expr: increase(cake_failovers_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing workers. Look at their restarts and the network."
      - alert: CakeGpuHot
        expr: cake_gpu_temperature_celsius > 85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is at {{ $value }} °C and may throttle."
      - alert: CakeReconcilesFail
        expr: sum by (kind) (rate(cake_operator_reconciles_total{result="error"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The operator keeps failing to reconcile a {{ $labels.kind }}. Its log says why."
