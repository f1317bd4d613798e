# A cluster is one job, with "tabletd" in its name. Series with a server_id are the active coordinator's view, which
# includes dead servers. They are aggregated without `instance`, so that a change of coordinator restarts no alert.
groups:
  - name: tabletd-cluster
    rules:
      - alert: TabletdNodeUnreachable
        expr: up{job=~".*tabletd.*"} == 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down, or refuses Prometheus's login."

      - alert: TabletdNoActiveCoordinator
        expr: group by (job) (up{job=~".*tabletd.*"}) unless on (job) tabletd_coordinator_active == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No coordinator is active, so nothing can fail over.

      - alert: TabletdVoterDown
        expr: max by (job) (tabletd_quorum_voters - tabletd_quorum_live_voters) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Voting coordinators down: {{ $value }}. See `tabletd quorum`."

      - alert: TabletdServerDown
        expr: max by (job, server_id) (tabletd_server_live) == 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Server {{ $labels.server_id }} is down. See `tabletd status`."

      - alert: TabletdBucketsLeaderless
        expr: sum by (job) (tabletd_leaderless_replicas{server_id!=""}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Some buckets have no leader, and serve nothing. See `tabletd status`.

      - alert: TabletdWritesRefused
        expr: sum by (job) (tabletd_refusing_leader_replicas{server_id!=""}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Buckets that refuse writes: {{ $value }}. See `tabletd status`."

      - alert: TabletdLeadersNotActive
        expr: >-
          max by (job, server_id)
          (tabletd_num_leader_replicas{server_id!=""} - tabletd_active_leader_replicas) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Leaders still recovering on server {{ $labels.server_id }}: {{ $value }}."

      - alert: TabletdReplicasOutOfSync
        expr: max by (job, server_id) (tabletd_num_replicas{server_id!=""} - tabletd_in_sync_replicas) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Replicas out of sync on server {{ $labels.server_id }}: {{ $value }}."

      - alert: TabletdStandbysNotReady
        expr: >-
          max by (job, server_id)
          (tabletd_standby_replicas{server_id!=""} - tabletd_ready_standby_replicas) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Standbys still loading on server {{ $labels.server_id }}: {{ $value }}."

      - alert: TabletdConsumerAtRisk
        expr: max by (job, table, consumer) (tabletd_consumer_retention_used) > 0.5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.consumer }} has used {{ $value | humanizePercentage }} of the retention of {{ $labels.table }}."

      - alert: TabletdConsumerLost
        expr: max by (job, table, consumer) (tabletd_consumer_lost) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.consumer }} can no longer resume on {{ $labels.table }}. See `tabletd consumers`."

      - alert: TabletdMixedVersions
        expr: count by (job) (group by (job, version) (tabletd_build_info)) > 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "The nodes run {{ $value }} versions. An upgrade may be stuck."

  - name: tabletd-node
    rules:
      - alert: TabletdDiskAlmostFull
        expr: tabletd_disk_free_bytes < 1024 * 1024 * 1024
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanize1024 }}B free. Writes stop at disk.min-free."

      - alert: TabletdDiskFilling
        expr: predict_linear(tabletd_disk_free_bytes[2h], 12 * 3600) < 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "At this rate the disk of {{ $labels.instance }} is full within 12 hours."

      - alert: TabletdMemoryOverBudget
        expr: tabletd_memory_resident_bytes / tabletd_memory_budget_bytes > 1.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of memory.budget."

      - alert: TabletdOpenFilesNearLimit
        expr: tabletd_open_files / tabletd_open_files_limit > 0.85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its limit on open files."

      - alert: TabletdStandbyLagging
        expr: tabletd_standby_lag_offsets > 100000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A standby on {{ $labels.instance }} is far behind, which slows a failover."

      - alert: TabletdTransitionsQueued
        expr: tabletd_transitions_queued > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Leader promotions waiting on {{ $labels.instance }}: {{ $value }}."

      - alert: TabletdSnapshotsOverdue
        expr: tabletd_snapshot_age_seconds > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Changes on {{ $labels.instance }} have waited over an hour for a snapshot. Check remote storage."

      - alert: TabletdLakeLagging
        expr: tabletd_lake_lag_seconds > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Changes on {{ $labels.instance }} have waited over an hour for the lake."

      - alert: TabletdRequestsFailing
        expr: >-
          sum by (job, instance) (rate(tabletd_request_errors_total[5m]))
          / sum by (job, instance) (rate(tabletd_request_duration_seconds_count[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Errors on {{ $labels.instance }} come to {{ $value | humanizePercentage }} of its requests."

      # Only writes and lookups: fetches wait for data on purpose.
      - alert: TabletdRequestsSlow
        expr: >-
          histogram_quantile(0.99, sum by (job, instance, le)
          (rate(tabletd_request_duration_seconds_bucket{method=~".*(PutKv|Upsert|Tables/Write|ProduceLog|Lookup)"}[5m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the writes and lookups on {{ $labels.instance }} take more than a second."
