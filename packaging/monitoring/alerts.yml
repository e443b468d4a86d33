# Prometheus alert rules for daemons mounted with -o metrics=ADDRESS.
groups:
  - name: warmfs
    rules:
      - alert: WarmfsSpoolFilling
        expr: warmfs_mount_uploads_spool_bytes / (warmfs_mount_uploads_spool_capacity_bytes > 0) > 0.8
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The spool of {{ $labels.mount }} is over 80% full; writers will soon wait for uploads."

      - alert: WarmfsUploadOld
        expr: warmfs_mount_uploads_oldest_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: "A file closed in {{ $labels.mount }} over 15 minutes ago is still only on this node."

      - alert: WarmfsUploadFailing
        expr: warmfs_mount_uploads_failed_files > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Uploads from {{ $labels.mount }} keep failing; warmfs status names them and the cause."

      - alert: WarmfsServerDying
        expr: increase(warmfs_restarts_total[1h]) > 3
        labels: {severity: warning}
        annotations:
          summary: "The server keeps being replaced; warmfs status gives the cause."

      - alert: WarmfsCacheThrashing
        expr: increase(warmfs_cache_evicted_bytes_total[1h]) > warmfs_cache_disk_limit_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The cache evicted more than its own size within an hour; raise cache_size."

      # The floor keeps the jitter of an idle NVMe drive out.
      - alert: WarmfsCacheDriveSlow
        expr: >
          warmfs_cache_drive_recent_latency_micros > 2 * warmfs_cache_drive_usual_latency_micros
          and warmfs_cache_drive_recent_latency_micros > 1000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Reads from {{ $labels.drive }} take twice their usual time."

      - alert: WarmfsCorruptData
        expr: increase(warmfs_read_hash_failures_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Bytes did not match the manifest; the log names the file."
