# Prometheus alert rules for ingestd. List this file under `rule_files`, and scrape each daemon's `http`:
#
#   scrape_configs:
#     - job_name: ingestd
#       scrape_interval: 5s
#       static_configs: [{targets: ["127.0.0.1:8560"]}]

groups:
  - name: ingestd
    rules:
      - alert: IngestdDown
        expr: up{job="ingestd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "ingestd on {{ $labels.instance }} does not answer."}

      - alert: IngestdUnhealthy
        expr: ingestd_healthy == 0
        labels: {severity: critical}
        annotations: {summary: "The pipeline on {{ $labels.instance }} has failed, hangs, or cannot write."}

      - alert: IngestdNotWriting
        expr: ingestd_files_failing == 1
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot write its files; see its log."}

      # Under 50 GB, or full within half an hour at the rate of the last ten minutes.
      - alert: IngestdDiskFillingUp
        expr: ingestd_files_free_bytes < 50e9 or predict_linear(ingestd_files_free_bytes[10m], 1800) < 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The folder that {{ $labels.instance }} writes in is running out of space."}

      - alert: IngestdRestarting
        expr: changes(process_start_time_seconds{job="ingestd"}[15m]) > 2
        labels: {severity: critical}
        annotations: {summary: "ingestd on {{ $labels.instance }} keeps restarting."}

      - alert: IngestdLosingFrames
        expr: increase(ingestd_frames_total{outcome=~"dropped|corrupt|late"}[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: "Frames on {{ $labels.instance }} were {{ $labels.outcome }}."}

      - alert: IngestdDamagedFrames
        expr: increase(ingestd_damaged_frames_total[5m]) > 0
        labels: {severity: warning}
        annotations: {summary: "The sender of {{ $labels.instance }} has marked frames as incomplete."}

      - alert: IngestdSkippingMessages
        expr: increase(ingestd_skipped_messages_total[5m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has skipped {{ $labels.reason }} messages."}

      # An acquisition that is aborted on purpose is incomplete too.
      - alert: IngestdIncompleteSeries
        expr: increase(ingestd_series_total{outcome="incomplete"}[5m]) > 0
        labels: {severity: warning}
        annotations: {summary: "A series on {{ $labels.instance }} is incomplete; see its ledger."}

      - alert: IngestdFallingBehind
        expr: avg_over_time(ingestd_limit[1m]) > 0.5
        for: 30s
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} does not keep up; the limit is {{ $labels.stage }}."}

      # Without a reader, these outputs hold the detector back as soon as frames come.
      - alert: IngestdReaderAbsent
        expr: ingestd_output_readers{output=~"push|forward"} == 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Nothing reads output.{{ $labels.output }} on {{ $labels.instance }}."}

      # Readers of push share its messages out, so neither gets them all.
      - alert: IngestdSecondReader
        expr: ingestd_output_readers{output="push"} > 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Several readers share output.push on {{ $labels.instance }}."}

      - alert: IngestdDetectorDisconnected
        expr: max by (instance, endpoint) (ingestd_input_connected) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has no sender on {{ $labels.endpoint }}."}

      - alert: IngestdReloadRefused
        expr: ingestd_last_reload_successful == 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has refused an edit, and runs with its earlier settings."}
