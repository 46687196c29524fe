groups:
  - name: tpuobs.recording
    rules:
      - record: run_rank_phase:tpuobs_run_phase_seconds:rate5m
        expr: sum by (run, rank, phase) (rate(tpuobs_run_phase_seconds_total[5m]))
      - record: run_rank:tpuobs_run_stepping_seconds:rate5m
        expr: >-
          sum by (run, rank)
          (run_rank_phase:tpuobs_run_phase_seconds:rate5m{phase=~"productive|data|other"}) > 0
      # The share of a step with the device idle for want of input.
      - record: run_rank:tpuobs_run_starved:ratio5m
        expr: >-
          (sum by (run, rank) (run_rank_phase:tpuobs_run_phase_seconds:rate5m{phase="data"})
          or 0 * run_rank:tpuobs_run_stepping_seconds:rate5m)
          / run_rank:tpuobs_run_stepping_seconds:rate5m
      - record: run_rank:tpuobs_run_data_wait_seconds:avg5m
        expr: max by (run, rank) (avg_over_time(tpuobs_run_data_wait_seconds[5m]))
      # A run is as productive as its worst rank.
      - record: run:tpuobs_run_goodput:ratio5m
        expr: >-
          min by (run) (
          sum by (run, rank) (run_rank_phase:tpuobs_run_phase_seconds:rate5m{phase="productive"})
          / (sum by (run, rank) (run_rank_phase:tpuobs_run_phase_seconds:rate5m) > 0))
