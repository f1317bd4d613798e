# For `promtool test rules`. A check without exp_alerts expects silence.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a restart is quiet, and a node that stays down is not
    interval: 1m
    input_series:
      - {series: 'up{job="tabletd",instance="s1"}', values: 1 0 0 1 1 0x10}
      - {series: 'up{job="other",instance="s1"}', values: 0x15}
    alert_rule_test:
      - {alertname: TabletdNodeUnreachable, eval_time: 2m}
      - {alertname: TabletdNodeUnreachable, eval_time: 7m}
      - alertname: TabletdNodeUnreachable
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd, instance: s1}
            exp_annotations:
              summary: "s1 is down, or refuses Prometheus's login."

  - name: a handover is quiet, and coordinators that are all idle or all gone are not
    interval: 1m
    input_series:
      - {series: 'up{job="tabletd",instance="s1"}', values: 1x20}
      - {series: 'tabletd_coordinator_active{job="tabletd",instance="c1"}', values: 1 1 0 0 0 0 0 0 0 0 stale}
      - {series: 'tabletd_coordinator_active{job="tabletd",instance="c2"}', values: 0 0 0 1 1 1 0 0 0 0 stale}
    alert_rule_test:
      - {alertname: TabletdNoActiveCoordinator, eval_time: 2m}
      - {alertname: TabletdNoActiveCoordinator, eval_time: 5m}
      - alertname: TabletdNoActiveCoordinator
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: tabletd}
            exp_annotations:
              summary: "No coordinator is active, so nothing can fail over."
      - alertname: TabletdNoActiveCoordinator
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: tabletd}
            exp_annotations:
              summary: "No coordinator is active, so nothing can fail over."

  - name: a voter is down
    interval: 1m
    input_series:
      - {series: 'tabletd_quorum_voters{job="tabletd",instance="c1"}', values: 3x10}
      - {series: 'tabletd_quorum_live_voters{job="tabletd",instance="c1"}', values: 3 3 2x8}
    alert_rule_test:
      - {alertname: TabletdVoterDown, eval_time: 6m}
      - alertname: TabletdVoterDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd}
            exp_annotations:
              summary: "Voting coordinators down: 1. See `tabletd quorum`."

  - name: a dead server's alert outlasts a change of coordinator
    interval: 1m
    input_series:
      - {series: 'tabletd_server_live{job="tabletd",instance="c1",server_id="3"}', values: 0 0 stale}
      - {series: 'tabletd_server_live{job="tabletd",instance="c2",server_id="3"}', values: _ _ 0x5}
      - {series: 'tabletd_server_live{job="tabletd",instance="c2",server_id="1"}', values: 1x7}
    alert_rule_test:
      - {alertname: TabletdServerDown, eval_time: 2m}
      - alertname: TabletdServerDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd, server_id: "3"}
            exp_annotations:
              summary: "Server 3 is down. See `tabletd status`."

  - name: refused writes are counted once, whoever reports them
    interval: 1m
    input_series:
      - {series: 'tabletd_refusing_leader_replicas{job="tabletd",instance="c1",server_id="1"}', values: 0 2 0 2x3}
      - {series: 'tabletd_refusing_leader_replicas{job="tabletd",instance="s1"}', values: 0 2 0 2x3}
    alert_rule_test:
      - {alertname: TabletdWritesRefused, eval_time: 2m}
      - alertname: TabletdWritesRefused
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: tabletd}
            exp_annotations:
              summary: "Buckets that refuse writes: 2. See `tabletd status`."

  - name: only the coordinator's view counts as leaderless
    interval: 1m
    input_series:
      - {series: 'tabletd_leaderless_replicas{job="tabletd",instance="s1"}', values: 1x10}
      - {series: 'tabletd_leaderless_replicas{job="tabletd",instance="c1",server_id="1"}', values: 0x4 2x5}
    alert_rule_test:
      - {alertname: TabletdBucketsLeaderless, eval_time: 5m}
      - alertname: TabletdBucketsLeaderless
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: tabletd}
            exp_annotations:
              summary: "Some buckets have no leader, and serve nothing. See `tabletd status`."

  - name: a server that is behind alerts once, though it reports on itself too
    interval: 1m
    input_series:
      - {series: 'tabletd_num_replicas{job="tabletd",instance="s1"}', values: 9x40}
      - {series: 'tabletd_num_replicas{job="tabletd",instance="c1",server_id="1"}', values: 9x40}
      - {series: 'tabletd_in_sync_replicas{job="tabletd",instance="s1"}', values: 5x40}
      - {series: 'tabletd_in_sync_replicas{job="tabletd",instance="c1",server_id="1"}', values: 5x40}
      - {series: 'tabletd_num_leader_replicas{job="tabletd",instance="s1"}', values: 3x40}
      - {series: 'tabletd_num_leader_replicas{job="tabletd",instance="c1",server_id="1"}', values: 3x40}
      - {series: 'tabletd_active_leader_replicas{job="tabletd",instance="s1"}', values: 2x40}
      - {series: 'tabletd_active_leader_replicas{job="tabletd",instance="c1",server_id="1"}', values: 2x40}
      - {series: 'tabletd_standby_replicas{job="tabletd",instance="s1"}', values: 3x40}
      - {series: 'tabletd_standby_replicas{job="tabletd",instance="c1",server_id="1"}', values: 3x40}
      - {series: 'tabletd_ready_standby_replicas{job="tabletd",instance="s1"}', values: 1x40}
      - {series: 'tabletd_ready_standby_replicas{job="tabletd",instance="c1",server_id="1"}', values: 1x40}
    alert_rule_test:
      - {alertname: TabletdLeadersNotActive, eval_time: 4m}
      - alertname: TabletdLeadersNotActive
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: tabletd, server_id: "1"}
            exp_annotations:
              summary: "Leaders still recovering on server 1: 1."
      - {alertname: TabletdReplicasOutOfSync, eval_time: 14m}
      - alertname: TabletdReplicasOutOfSync
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd, server_id: "1"}
            exp_annotations:
              summary: "Replicas out of sync on server 1: 4."
      - {alertname: TabletdStandbysNotReady, eval_time: 29m}
      - alertname: TabletdStandbysNotReady
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd, server_id: "1"}
            exp_annotations:
              summary: "Standbys still loading on server 1: 2."

  - name: an upgrade is stuck
    interval: 1m
    input_series:
      - {series: 'tabletd_build_info{job="tabletd",instance="s1",version="1"}', values: 1x200}
      - {series: 'tabletd_build_info{job="tabletd",instance="s2",version="1"}', values: 1x60 stale}
      - {series: 'tabletd_build_info{job="tabletd",instance="s2",version="2"}', values: _x61 1x140}
    alert_rule_test:
      - {alertname: TabletdMixedVersions, eval_time: 150m}
      - alertname: TabletdMixedVersions
        eval_time: 190m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd}
            exp_annotations:
              summary: "The nodes run 2 versions. An upgrade may be stuck."

  - name: one disk is low but steady, and another is roomy but filling
    interval: 1m
    input_series:
      - {series: 'tabletd_disk_free_bytes{job="tabletd",instance="s1"}', values: 536870912x120}
      - {series: 'tabletd_disk_free_bytes{job="tabletd",instance="s2"}', values: 50000000000-100000000x120}
    alert_rule_test:
      - alertname: TabletdDiskAlmostFull
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: tabletd, instance: s1}
            exp_annotations:
              summary: "s1 has 512MiB free. Writes stop at disk.min-free."
      - {alertname: TabletdDiskFilling, eval_time: 30m}
      - alertname: TabletdDiskFilling
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd, instance: s2}
            exp_annotations:
              summary: "At this rate the disk of s2 is full within 12 hours."

  - name: memory is over budget, which a coordinator does not have
    interval: 1m
    input_series:
      - {series: 'tabletd_memory_budget_bytes{job="tabletd",instance="s1"}', values: 100x40}
      - {series: 'tabletd_memory_resident_bytes{job="tabletd",instance="s1"}', values: 110x19 150x20}
      - {series: 'tabletd_memory_resident_bytes{job="tabletd",instance="c1"}', values: 900x40}
    alert_rule_test:
      - {alertname: TabletdMemoryOverBudget, eval_time: 19m}
      - alertname: TabletdMemoryOverBudget
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd, instance: s1}
            exp_annotations:
              summary: "s1 uses 150% of memory.budget."

  - name: open files near their limit
    interval: 1m
    input_series:
      - {series: 'tabletd_open_files_limit{job="tabletd",instance="s1"}', values: 1000x20}
      - {series: 'tabletd_open_files{job="tabletd",instance="s1"}', values: 800x9 900x10}
    alert_rule_test:
      - {alertname: TabletdOpenFilesNearLimit, eval_time: 9m}
      - alertname: TabletdOpenFilesNearLimit
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd, instance: s1}
            exp_annotations:
              summary: "s1 uses 90% of its limit on open files."

  - name: background work falls behind
    interval: 1m
    input_series:
      - {series: 'tabletd_standby_lag_offsets{job="tabletd",instance="s1"}', values: 500x19 200000x70}
      - {series: 'tabletd_transitions_queued{job="tabletd",instance="s1"}', values: 0x19 4x70}
      - {series: 'tabletd_snapshot_age_seconds{job="tabletd",instance="s1"}', values: 0+60x90}
      - {series: 'tabletd_lake_lag_seconds{job="tabletd",instance="s1"}', values: 0+60x90}
    alert_rule_test:
      - {alertname: TabletdStandbyLagging, eval_time: 30m}
      - alertname: TabletdStandbyLagging
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd, instance: s1}
            exp_annotations:
              summary: "A standby on s1 is far behind, which slows a failover."
      - {alertname: TabletdTransitionsQueued, eval_time: 25m}
      - alertname: TabletdTransitionsQueued
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd, instance: s1}
            exp_annotations:
              summary: "Leader promotions waiting on s1: 4."
      - {alertname: TabletdSnapshotsOverdue, eval_time: 60m}
      - alertname: TabletdSnapshotsOverdue
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd, instance: s1}
            exp_annotations:
              summary: "Changes on s1 have waited over an hour for a snapshot. Check remote storage."
      - {alertname: TabletdLakeLagging, eval_time: 60m}
      - alertname: TabletdLakeLagging
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd, instance: s1}
            exp_annotations:
              summary: "Changes on s1 have waited over an hour for the lake."

  - name: one server fails a tenth of its requests, and another a hundredth
    interval: 1m
    input_series:
      - {series: 'tabletd_request_duration_seconds_count{job="tabletd",instance="s1"}', values: 0+600x30}
      - {series: 'tabletd_request_errors_total{job="tabletd",instance="s1"}', values: 0+60x30}
      - {series: 'tabletd_request_duration_seconds_count{job="tabletd",instance="s2"}', values: 0+600x30}
      - {series: 'tabletd_request_errors_total{job="tabletd",instance="s2"}', values: 0+6x30}
    alert_rule_test:
      - {alertname: TabletdRequestsFailing, eval_time: 10m}
      - alertname: TabletdRequestsFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd, instance: s1}
            exp_annotations:
              summary: "Errors on s1 come to 10% of its requests."

  - name: slow writes alert, and neither long polls nor writes of just under a second do
    interval: 1m
    input_series:
      - {series: 'tabletd_request_duration_seconds_bucket{job="tabletd",instance="s1",method="PutKv",le="0.54675"}', values: 0+0x30}
      - {series: 'tabletd_request_duration_seconds_bucket{job="tabletd",instance="s1",method="PutKv",le="1.0"}', values: 0+50x30}
      - {series: 'tabletd_request_duration_seconds_bucket{job="tabletd",instance="s1",method="PutKv",le="1.64025"}', values: 0+60x30}
      - {series: 'tabletd_request_duration_seconds_bucket{job="tabletd",instance="s1",method="PutKv",le="+Inf"}', values: 0+60x30}
      - {series: 'tabletd_request_duration_seconds_bucket{job="tabletd",instance="s2",method="FetchLog",le="0.54675"}', values: 0+0x30}
      - {series: 'tabletd_request_duration_seconds_bucket{job="tabletd",instance="s2",method="FetchLog",le="1.0"}', values: 0+50x30}
      - {series: 'tabletd_request_duration_seconds_bucket{job="tabletd",instance="s2",method="FetchLog",le="1.64025"}', values: 0+60x30}
      - {series: 'tabletd_request_duration_seconds_bucket{job="tabletd",instance="s2",method="FetchLog",le="+Inf"}', values: 0+60x30}
      - {series: 'tabletd_request_duration_seconds_bucket{job="tabletd",instance="s3",method="PutKv",le="0.54675"}', values: 0+0x30}
      - {series: 'tabletd_request_duration_seconds_bucket{job="tabletd",instance="s3",method="PutKv",le="1.0"}', values: 0+60x30}
      - {series: 'tabletd_request_duration_seconds_bucket{job="tabletd",instance="s3",method="PutKv",le="1.64025"}', values: 0+60x30}
      - {series: 'tabletd_request_duration_seconds_bucket{job="tabletd",instance="s3",method="PutKv",le="+Inf"}', values: 0+60x30}
    alert_rule_test:
      - {alertname: TabletdRequestsSlow, eval_time: 10m}
      - alertname: TabletdRequestsSlow
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd, instance: s1}
            exp_annotations:
              summary: "Over 1% of the writes and lookups on s1 take more than a second."

  - name: a stopped consumer alerts before retention overtakes it, and again once it has
    interval: 1m
    input_series:
      - {series: 'tabletd_consumer_retention_used{job="tabletd",table="fluss.t",consumer="mail"}', values: 0+0.1x10}
      - {series: 'tabletd_consumer_lost{job="tabletd",table="fluss.t",consumer="mail"}', values: 0x10 1x10}
    alert_rule_test:
      - {alertname: TabletdConsumerAtRisk, eval_time: 4m}
      - alertname: TabletdConsumerAtRisk
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, job: tabletd, table: fluss.t, consumer: mail}
            exp_annotations:
              summary: "mail has used 80% of the retention of fluss.t."
      - {alertname: TabletdConsumerLost, eval_time: 8m}
      - alertname: TabletdConsumerLost
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, job: tabletd, table: fluss.t, consumer: mail}
            exp_annotations:
              summary: "mail can no longer resume on fluss.t. See `tabletd consumers`."
