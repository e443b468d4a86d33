# For `promtool test rules`: each alert fires on the sick node, and none on the well one.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'warmfs_mount_uploads_spool_bytes{node="sick"}', values: 81x90}
      - {series: 'warmfs_mount_uploads_spool_capacity_bytes{node="sick"}', values: 100x90}
      - {series: 'warmfs_mount_uploads_oldest_seconds{node="sick"}', values: 0+60x90}
      - {series: 'warmfs_mount_uploads_failed_files{node="sick"}', values: 1x90}
      - {series: 'warmfs_cache_evicted_bytes_total{node="sick"}', values: 0+5x90}
      - {series: 'warmfs_cache_disk_limit_bytes{node="sick"}', values: 100x90}
      - {series: 'warmfs_cache_drive_recent_latency_micros{node="sick"}', values: 4100x90}
      - {series: 'warmfs_cache_drive_usual_latency_micros{node="sick"}', values: 2000x90}
      - {series: 'warmfs_read_hash_failures_total{node="sick"}', values: 0x85 1x4}
      - {series: 'warmfs_restarts_total{node="sick"}', values: 0+1x90}
      - {series: 'warmfs_restarts_total{node="well"}', values: 0x60 2x29}
      - {series: 'warmfs_mount_uploads_spool_bytes{node="well"}', values: 79x90}
      - {series: 'warmfs_mount_uploads_spool_capacity_bytes{node="well"}', values: 100x90}
      - {series: 'warmfs_mount_uploads_oldest_seconds{node="well"}', values: 60x90}
      - {series: 'warmfs_mount_uploads_failed_files{node="well"}', values: 0x88 1 1}
      - {series: 'warmfs_cache_evicted_bytes_total{node="well"}', values: 0+1x90}
      - {series: 'warmfs_cache_disk_limit_bytes{node="well"}', values: 100x90}
      - {series: 'warmfs_cache_drive_recent_latency_micros{node="well"}', values: 90x90}
      - {series: 'warmfs_cache_drive_usual_latency_micros{node="well"}', values: 30x90}
      - {series: 'warmfs_read_hash_failures_total{node="well"}', values: 1x90}
    promql_expr_test:
      - expr: count by (node) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{node="sick"}', value: 7}
