# Example Prometheus rules. They expect a scrape job named "dovetail"; docs/reliability.md shows one.
groups:
  - name: dovetail
    rules:
      - alert: DovetailDown
        expr: up{job="dovetail"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: DovetailViewFailed
        expr: dovetail_view_failed == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Queries of {{ $labels.view }} fail. `dovetail status` has the error."

      - alert: DovetailStreamStopped
        expr: dovetail_stream_stopped == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.stream }} has stopped at a gap in its topic."

      - alert: DovetailDrift
        expr: dovetail_drifted_rows > 0
        labels: {severity: critical}
        annotations:
          summary: "A run repaired {{ $value }} rows of {{ $labels.view }}. Check what was read from it before."

      - alert: DovetailRunFailed
        expr: dovetail_problems{kind="run_failed"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The last batch run failed. `dovetail status` has the error.

      - alert: DovetailRunOverdue
        expr: dovetail_problems{kind="run_overdue"} > 0
        labels: {severity: warning}
        annotations:
          summary: A scheduled batch run has not ended within --batch-deadline.

      # For a daily schedule. The gauge is 0 until the first run lands.
      - alert: DovetailNoRecentLanding
        expr: time() - (dovetail_last_batch_landed_timestamp_seconds > 0) > 2 * 86400
        labels: {severity: warning}
        annotations:
          summary: No batch run has landed for two days.

      - alert: DovetailLagging
        expr: dovetail_lag_events > 1000000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Queries do not yet see {{ $value | humanize }} events of {{ $labels.stream }}."

      # Remove this for streams that may be quiet.
      - alert: DovetailStreamSilent
        expr: changes(dovetail_events[1h]) == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "No event has come to {{ $labels.stream }} for two hours."

      - alert: DovetailRejects
        expr: delta(dovetail_stored_rejects[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Events are being skipped. The table system.rejects has them.

      - alert: DovetailOverloaded
        expr: rate(dovetail_limit_refusals_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing requests at its limit on {{ $labels.limit }}."

      - alert: DovetailServerErrors
        expr: sum by (instance) (rate(dovetail_http_requests_total{status=~"5.."}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} keeps failing requests. Its log says why."

      - alert: DovetailSourceFailing
        expr: dovetail_source_failing == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The stream {{ $labels.stream }} cannot follow its table, and Postgres keeps its log meanwhile. The status says why."

      - alert: DovetailSinkFailing
        expr: dovetail_sink_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The sink {{ $labels.sink }} cannot deliver. SHOW SINKS says why."

      - alert: DovetailSlowQueries
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(dovetail_query_seconds_bucket[10m]))) > 4
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One query in a hundred takes over 4 seconds on {{ $labels.instance }}."

      # Requests in flight come on top of --memory-limit.
      - alert: DovetailMemoryHigh
        expr: dovetail_resident_memory_bytes > 1.5 * dovetail_memory_limit_bytes
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds {{ $value | humanize1024 }}B, far over --memory-limit."

      - alert: DovetailDiskLow
        expr: >-
          dovetail_disk_free_bytes < 0.1 * dovetail_disk_bytes
          or predict_linear(dovetail_disk_free_bytes[6h], 86400) < 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} is nearly full, or will be within a day."
