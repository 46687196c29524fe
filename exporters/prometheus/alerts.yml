# Written by generate.py. Change that, and run it again.
groups:
- name: tpuobs.alerts
  rules:
  - alert: TpuobsRunStalled
    expr: count by (run) (tpuobs_run_finding{kind="hang"})
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: Run {{ $labels.run }} has stopped making progress.
      runbook: docs/runbook.md#tpuobsrunstalled
  - alert: TpuobsRunLost
    expr: count by (run) (max_over_time(tpuobs_run_status{status="running"}[30m])) unless count by (run)
      (tpuobs_run_status{status="running"}) unless count by (run) (max_over_time(tpuobs_run_status{status=~"finished|interrupted"}[35m]))
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: Run {{ $labels.run }} ended without finishing, and has not restarted.
      runbook: docs/runbook.md#tpuobsrunlost
  - alert: TpuobsStraggler
    expr: run_rank:tpuobs_run_straggler_gap:ratio5m
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: Run {{ $labels.run }} waits for rank {{ $labels.rank }}.
      runbook: docs/runbook.md#tpuobsstraggler
  - alert: TpuobsInputBound
    expr: max by (run) ((run_rank:tpuobs_run_starved:ratio5m > 0.05 and run_rank:tpuobs_run_starved:ratio5m
      * run_rank:tpuobs_run_step_time_seconds:avg5m > 0.001)) unless on (run) run_rank:tpuobs_run_straggler_gap:ratio5m
      or max by (run) ((run_rank:tpuobs_run_starved:ratio5m > 0.05 and run_rank:tpuobs_run_starved:ratio5m
      * run_rank:tpuobs_run_step_time_seconds:avg5m > 0.001)) and (quantile by (run) (0.5, run_rank:tpuobs_run_starved:ratio5m)
      and count by (run) (run_rank:tpuobs_run_starved:ratio5m) > 2 or min by (run) (run_rank:tpuobs_run_starved:ratio5m))
      > 0.05
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: Run {{ $labels.run }} waits for input on every host.
      runbook: docs/runbook.md#tpuobsinputbound
  - alert: TpuobsLossNotFinite
    expr: count by (run) (tpuobs_run_loss - tpuobs_run_loss != 0)
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: The loss of run {{ $labels.run }} is NaN or infinite.
      runbook: docs/runbook.md#tpuobslossnotfinite
  - alert: TpuobsRecompiling
    expr: count by (run) (tpuobs_run_finding{kind="recompilation"})
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Run {{ $labels.run }} keeps compiling the same function.
      runbook: docs/runbook.md#tpuobsrecompiling
  - alert: TpuobsHbmNearlyFull
    expr: max by (job, instance) (tpuobs_tpu_hbm_used_bytes / (tpuobs_tpu_hbm_total_bytes > 0)) >= 0.95
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: HBM on {{ $labels.instance }} is at least 95% full.
      runbook: docs/runbook.md#tpuobshbmnearlyfull
  - alert: TpuobsChipsIdle
    expr: count by (job, instance) (tpuobs_tpu_duty_cycle_ratio < 0.05) and max by (job, instance) (tpuobs_tpu_duty_cycle_ratio)
      > 0.3 or count by (job, instance) (tpuobs_tpu_chip_info) unless max by (job, instance) (tpuobs_tpu_duty_cycle_ratio)
      >= 0.05
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.instance }} has chips that are allocated but idle.'
      runbook: docs/runbook.md#tpuobschipsidle
  - alert: TpuobsChipThrottled
    expr: max by (job, instance, chip) (tpuobs_tpu_throttle_ratio) > 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Chip {{ $labels.chip }} of {{ $labels.instance }} is throttled.
      runbook: docs/runbook.md#tpuobschipthrottled
  - alert: TpuobsIciLinkFaulty
    expr: max by (job, instance, link) (tpuobs_tpu_ici_link_health) >= 6
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: Link {{ $labels.link }} of {{ $labels.instance }} has a lasting fault.
      runbook: docs/runbook.md#tpuobsicilinkfaulty
  - alert: TpuobsCollectorFailing
    expr: tpuobs_collector_success{collector!~"tpumonitoring|runtime"} == 0 or (tpuobs_collector_success
      == 0 and on (job, instance) tpuobs_tpu_chip_info and on (job, instance) tpuobs_run_status{status="running"})
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: The {{ $labels.collector }} collector on {{ $labels.instance }} is failing.
      runbook: docs/runbook.md#tpuobscollectorfailing
  - alert: TpuobsDestinationLagging
    expr: tpuobs_sink_lag_seconds > 300
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.instance }} is behind in sending to {{ $labels.sink }}.'
      runbook: docs/runbook.md#tpuobsdestinationlagging
