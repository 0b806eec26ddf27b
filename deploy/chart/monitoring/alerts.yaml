# Scrape with honor_labels, so that `namespace` and `pod` name the sharing pod and not the agent.
# Put the address of your copy of the docs in front of each runbook_url. The chart does, from monitoring.rules.docsUrl.
groups:
  - name: vramshare
    rules:
      - alert: VramshareNoLeader
        expr: absent(vramshare_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          runbook_url: docs/operating.md#vramsharenoleader
          summary: No webhook replica leads, so waiting pods are not placed. If none runs, sharing pods are refused.
      - alert: VramshareCertificateExpiring
        expr: min(vramshare_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        for: 15m
        labels: {severity: critical}
        annotations:
          runbook_url: docs/operating.md#vramsharecertificateexpiring
          summary: The webhook's certificate expires within a week, and then sharing pods are refused.
      - alert: VramshareAdmissionSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(vramshare_admission_duration_seconds_bucket[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/operating.md#vramshareadmissionslow
          summary: One admission in a hundred takes over 2 s. Check the API server and etcd.
      - alert: VramshareLedgerWritesFailing
        expr: sum(rate(vramshare_ledger_writes_total{outcome="error"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/operating.md#vramshareledgerwritesfailing
          summary: The webhook cannot write ledgers. Its log says why.
      - alert: VramsharePodsWaiting
        expr: max(vramshare_longest_wait_seconds) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/operating.md#vramsharepodswaiting
          summary: A pod has waited over 30 minutes for GPU memory. `kubectl vramshare status` says why.
      - alert: VramsharePodNotStarting
        expr: max by (cause) (max_over_time(vramshare_longest_start_delay_seconds[2m])) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/operating.md#vramsharepodnotstarting
          summary: A pod that lacks no GPU memory has not started ({{ $labels.cause }}). `kubectl vramshare doctor` names it.
      - alert: VramshareAgentDown
        expr: count by (node) (last_over_time(vramshare_agent_serving[6h]) and on (job, instance) up == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/operating.md#vramshareagentdown
          summary: The agent of node {{ $labels.node }} does not answer.
      - alert: VramshareAgentNotServing
        expr: max by (node) (vramshare_agent_serving) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/operating.md#vramshareagentnotserving
          summary: Node {{ $labels.node }} takes no sharing pods. `kubectl get gpunodes -o wide` says why.
      - alert: VramshareAgentRefusing
        expr: sum by (node) (increase(vramshare_agent_refusals_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          runbook_url: docs/operating.md#vramshareagentrefusing
          summary: The agent of node {{ $labels.node }} refused to start a pod. The pod's events say why.
      - alert: VramshareMemoryCapUnproved
        expr: max by (node) (vramshare_memory_cap_proved) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/operating.md#vramsharememorycapunproved
          summary: Pods run uncapped on node {{ $labels.node }}. `kubectl vramshare doctor` says why.
      - alert: VramshareCardWithdrawn
        expr: min by (node, uuid) (vramshare_card_healthy) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/operating.md#vramsharecardwithdrawn
          summary: Card {{ $labels.uuid }} of node {{ $labels.node }} is withdrawn for a fault.
      - alert: VramshareCardOvercommitted
        expr: >-
          max by (node, uuid) (vramshare_card_booked_bytes > 0) + max by (node, uuid) (vramshare_card_outside_bytes)
          > 1.05 * max by (node, uuid) (vramshare_card_capacity_bytes)
          or max by (node, uuid) (vramshare_card_booked_bytes) > max by (node, uuid) (vramshare_card_capacity_bytes)
        for: 5m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/operating.md#vramsharecardovercommitted
          summary: Card {{ $labels.uuid }} of node {{ $labels.node }} lacks memory that pods have booked.
      - alert: VramsharePodOutsideShare
        expr: max by (namespace, pod, kind) (vramshare_pod_violation) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/operating.md#vramsharepodoutsideshare
          summary: Pod {{ $labels.namespace }}/{{ $labels.pod }} is outside its share ({{ $labels.kind }}).
      - alert: VramsharePodAboveComputeLimit
        expr: >-
          max by (namespace, pod, uuid) (avg_over_time(vramshare_pod_utilization_ratio[15m]))
          > max by (namespace, pod, uuid) (vramshare_pod_compute_limit_ratio) + 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/operating.md#vramsharepodabovecomputelimit
          summary: The driver shows pod {{ $labels.namespace }}/{{ $labels.pod }} well above its compute limit, so its program is not taking turns.
      - alert: VramshareShareIdle
        expr: |
          min by (namespace, pod) (vramshare_pod_idle_seconds) > 6 * 3600
          unless on (namespace, pod) (vramshare_pod_booked_bytes unless vramshare_pod_idle_seconds)
        labels: {severity: info}
        annotations:
          runbook_url: docs/operating.md#vramshareshareidle
          summary: Pod {{ $labels.namespace }}/{{ $labels.pod }} has held GPU memory for over 6 hours with no work on its cards.
      - alert: VramsharePreemptionStuck
        expr: max(vramshare_oldest_claim_seconds{cause="preemption"}) > 600
        labels: {severity: warning}
        annotations:
          runbook_url: docs/operating.md#vramsharepreemptionstuck
          summary: A pod has waited over 10 minutes for its victims to leave. Run kubectl vramshare status.
      - alert: VramsharePreemptionsFrequent
        expr: sum(increase(vramshare_preemptions_total[1h])) > 50
        labels: {severity: info}
        annotations:
          runbook_url: docs/operating.md#vramsharepreemptionsfrequent
          summary: Over 50 pods were preempted in an hour, and their work may be lost. Add cards, or review the priorities.
      - alert: VramshareCardsDrainingLong
        expr: max(vramshare_oldest_claim_seconds{cause="long_wait"}) > 1800
        labels: {severity: info}
        annotations:
          runbook_url: docs/operating.md#vramsharecardsdraininglong
          summary: Cards have been draining for a waiting pod for over 30 minutes. Run kubectl vramshare status.
