# Sample Prometheus rules for the /metrics of `redraft serve`.
groups:
  - name: redraft
    rules:
      - alert: RedraftDown
        expr: up{job="redraft"} == 0
        for: 2m
        annotations: {summary: "The console or its Redis does not answer."}
      - alert: RedraftNoWorkers
        expr: redraft_workers == 0
        for: 2m
        annotations: {summary: "No worker is alive."}
      - alert: RedraftStalled
        expr: redraft_stalled_sessions > 0
        for: 5m
        annotations: {summary: "Sessions are overdue, or queued where no worker listens."}
      - alert: RedraftQueueIsOld
        expr: redraft_queue_oldest_wait_seconds > 600
        for: 10m
        annotations: {summary: "The queue {{ $labels.queue }} needs more workers."}
      - alert: RedraftDeliveriesAreLate
        expr: redraft_late_deliveries > 0
        for: 10m
        annotations: {summary: "Results are {{ $labels.delivery }}. `redraft doctor` has the error."}
      - alert: RedraftWorkersCrash
        expr: increase(redraft_recovered_leases_total[15m]) > 0
        annotations: {summary: "A worker died or froze with sessions in hand."}
      - alert: RedraftPumpFails
        expr: increase(redraft_pump_errors_total[5m]) > 0
        annotations: {summary: "A session or a batch cannot move on. `redraft doctor` names it."}
      - alert: RedraftManyFailures
        expr: sum(rate(redraft_outcomes_total{status="failed"}[15m])) / sum(rate(redraft_outcomes_total[15m])) > 0.05
        for: 15m
        annotations: {summary: "More than 5% of sessions fail."}
      - alert: RedraftSpendIsHigh
        expr: sum(increase(redraft_cost_dollars_total[1h])) > 50
        annotations: {summary: "Models cost more than $50 in the last hour."}
