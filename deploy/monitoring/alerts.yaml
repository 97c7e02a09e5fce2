# Prometheus rules. Scrape all masters of one cluster as one job.
groups:
  - name: shardwell
    rules:
      - alert: ShardwellNoLeader
        expr: max by (job) (shardwell_raft_is_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No master leads, so every call fails. Start a majority of them.
      - alert: ShardwellMasterMissing
        expr: sum by (job) (shardwell_raft_knows_leader) < max by (job) (shardwell_raft_voters)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A master is down or cut off.
      - alert: ShardwellMastersUnseen
        expr: absent(shardwell_raft_term)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No master can be scraped.
      - alert: ShardwellLeaderFlapping
        expr: max by (job) (delta(shardwell_raft_term[15m])) > 5
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: Elections keep happening. Look at the masters' disks and network.
      - alert: ShardwellNodeInTrouble
        expr: sum by (job, state) (shardwell_nodes{state=~"suspect|blocked"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A node is {{ $labels.state }}.
      - alert: ShardwellNoNodes
        expr: sum by (job) (shardwell_nodes{state="serving"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No node takes writes.
      - alert: ShardwellNodeAway
        expr: sum by (job) (shardwell_nodes_away) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A node is down or cut off. Its objects are given up after --rejoin-ttl.
      - alert: ShardwellDiskAway
        expr: sum by (job) (shardwell_disks_away) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A disk's node is down. Its objects are given up after --disk-ttl.
      - alert: ShardwellVersionLost
        expr: sum by (job) (increase(shardwell_versions_lost_total[15m])) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: A published version was lost with a node. The leader's log names it.
      - alert: ShardwellRepairStuck
        expr: sum by (job) (shardwell_repair_backlog_keys) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Keys lack replicas. Add a node, or make room.
      - alert: ShardwellWritesRefused
        expr: sum by (job, cause) (rate(shardwell_write_refusals_total{cause=~"no_space|over_quota|unavailable"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Writes keep failing with {{ $labels.cause }}.
      - alert: ShardwellRdmaFallingBack
        expr: sum by (job) (rate(shardwell_rdma_fallbacks_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Transfers take TCP because RDMA fails. Run shardwell doctor on the clients' hosts.
      - alert: ShardwellConnectionsRefused
        expr: rate(shardwell_connections_refused_total[5m]) > 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Something keeps connecting to {{ $labels.instance }} with wrong credentials. Its log has the address.
