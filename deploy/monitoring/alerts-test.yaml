# promtool test rules alerts-test.yaml
rule_files: [alerts.yaml]
tests:
  - name: a change of leader is quiet, and a lasting lack of one is not
    interval: 1m
    input_series:
      - {series: 'vramshare_leader{instance="1"}', values: 1x5 0x30}
      - {series: 'vramshare_leader{instance="2"}', values: 0x7 1x6 stale}
    alert_rule_test:
      - {alertname: VramshareNoLeader, eval_time: 14m, exp_alerts: []}
      - alertname: VramshareNoLeader
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              runbook_url: docs/operating.md#vramsharenoleader
              summary: No webhook replica leads, so waiting pods are not placed. If none runs, sharing pods are refused.
  - name: a replica that has no certificate yet does not count as expired
    interval: 1m
    input_series:
      - {series: 'vramshare_certificate_expiry_timestamp_seconds{instance="1"}', values: 0x60}
      - {series: 'vramshare_certificate_expiry_timestamp_seconds{instance="2"}', values: 606000x60}
    alert_rule_test:
      - {alertname: VramshareCertificateExpiring, eval_time: 30m, exp_alerts: []}
      - alertname: VramshareCertificateExpiring
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              runbook_url: docs/operating.md#vramsharecertificateexpiring
              summary: The webhook's certificate expires within a week, and then sharing pods are refused.
  - name: admissions turn slow
    interval: 1m
    input_series:
      - {series: 'vramshare_admission_duration_seconds_bucket{le="0.512"}', values: 0+10x20 200x20}
      - {series: 'vramshare_admission_duration_seconds_bucket{le="4.096"}', values: 0+10x41}
      - {series: 'vramshare_admission_duration_seconds_bucket{le="+Inf"}', values: 0+10x41}
    alert_rule_test:
      - {alertname: VramshareAdmissionSlow, eval_time: 20m, exp_alerts: []}
      - alertname: VramshareAdmissionSlow
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              runbook_url: docs/operating.md#vramshareadmissionslow
              summary: One admission in a hundred takes over 2 s. Check the API server and etcd.
  - name: conflicts are normal, and errors are not
    interval: 1m
    input_series:
      - {series: 'vramshare_ledger_writes_total{outcome="conflict"}', values: 0+50x40}
      - {series: 'vramshare_ledger_writes_total{outcome="error"}', values: 0x20 1+1x20}
    alert_rule_test:
      - {alertname: VramshareLedgerWritesFailing, eval_time: 20m, exp_alerts: []}
      - alertname: VramshareLedgerWritesFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              runbook_url: docs/operating.md#vramshareledgerwritesfailing
              summary: The webhook cannot write ledgers. Its log says why.
  - name: a pod waits on and on
    interval: 1m
    input_series:
      - {series: 'vramshare_longest_wait_seconds', values: 0+60x40}
    alert_rule_test:
      - {alertname: VramsharePodsWaiting, eval_time: 30m, exp_alerts: []}
      - alertname: VramsharePodsWaiting
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              runbook_url: docs/operating.md#vramsharepodswaiting
              summary: A pod has waited over 30 minutes for GPU memory. `kubectl vramshare status` says why.
  - name: an agent that stops answering is named, and a node that has left is not
    interval: 1m
    input_series:
      - {series: 'vramshare_agent_serving{job="v",instance="1",node="a"}', values: 1x9 stale}
      - {series: 'up{job="v",instance="1"}', values: 1x9 0x20}
      - {series: 'vramshare_agent_serving{job="v",instance="2",node="b"}', values: 1x9 stale}
      - {series: 'up{job="v",instance="2"}', values: 1x9 stale}
    alert_rule_test:
      - {alertname: VramshareAgentDown, eval_time: 12m, exp_alerts: []}
      - alertname: VramshareAgentDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              runbook_url: docs/operating.md#vramshareagentdown
              summary: The agent of node a does not answer.
  - name: an agent gets time to start
    interval: 1m
    input_series:
      - {series: 'vramshare_agent_serving{node="a"}', values: 0x20}
      - {series: 'vramshare_agent_serving{node="b"}', values: 0x5 1x15}
    alert_rule_test:
      - {alertname: VramshareAgentNotServing, eval_time: 5m, exp_alerts: []}
      - alertname: VramshareAgentNotServing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              runbook_url: docs/operating.md#vramshareagentnotserving
              summary: Node a takes no sharing pods. `kubectl get gpunodes -o wide` says why.
  - name: one refusal is worth knowing of
    interval: 1m
    input_series:
      - {series: 'vramshare_agent_refusals_total{node="a"}', values: 0x10 1x10}
      - {series: 'vramshare_agent_refusals_total{node="b"}', values: 3x21}
    alert_rule_test:
      - {alertname: VramshareAgentRefusing, eval_time: 10m, exp_alerts: []}
      - alertname: VramshareAgentRefusing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              runbook_url: docs/operating.md#vramshareagentrefusing
              summary: The agent of node a refused to start a pod. The pod's events say why.
  - name: a withdrawn card is one alert while its index shifts
    interval: 1m
    input_series:
      - {series: 'vramshare_card_healthy{node="a",card="1",uuid="GPU-1"}', values: 1x4 0 0 stale}
      - {series: 'vramshare_card_healthy{node="a",card="0",uuid="GPU-1"}', values: _x7 0x5}
    alert_rule_test:
      - {alertname: VramshareCardWithdrawn, eval_time: 6m, exp_alerts: []}
      - alertname: VramshareCardWithdrawn
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, uuid: GPU-1}
            exp_annotations:
              runbook_url: docs/operating.md#vramsharecardwithdrawn
              summary: Card GPU-1 of node a is withdrawn for a fault.
  - name: outside memory matters once pods have booked the same
    interval: 1m
    input_series:
      - {series: 'vramshare_card_capacity_bytes{node="a",uuid="GPU-1"}', values: 16x30}
      - {series: 'vramshare_card_outside_bytes{node="a",uuid="GPU-1"}', values: 12x30}
      - {series: 'vramshare_card_booked_bytes{node="a",uuid="GPU-1"}', values: 4x10 8x19}
    alert_rule_test:
      - {alertname: VramshareCardOvercommitted, eval_time: 10m, exp_alerts: []}
      - alertname: VramshareCardOvercommitted
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, uuid: GPU-1}
            exp_annotations:
              runbook_url: docs/operating.md#vramsharecardovercommitted
              summary: Card GPU-1 of node a lacks memory that pods have booked.
  - name: a card that is booked a little past its size is named
    interval: 1m
    input_series:
      - {series: 'vramshare_card_capacity_bytes{node="a",uuid="GPU-1"}', values: 14915x10}
      - {series: 'vramshare_card_booked_bytes{node="a",uuid="GPU-1"}', values: 15360x10}
    alert_rule_test:
      - alertname: VramshareCardOvercommitted
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, uuid: GPU-1}
            exp_annotations:
              runbook_url: docs/operating.md#vramsharecardovercommitted
              summary: Card GPU-1 of node a lacks memory that pods have booked.
  - name: a pod outside its share is named
    interval: 1m
    input_series:
      - {series: 'vramshare_pod_violation{node="a",namespace="ml",pod="greedy",kind="over_share"}', values: _x5 1x10}
    alert_rule_test:
      - {alertname: VramsharePodOutsideShare, eval_time: 6m, exp_alerts: []}
      - alertname: VramsharePodOutsideShare
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: greedy, kind: over_share}
            exp_annotations:
              runbook_url: docs/operating.md#vramsharepodoutsideshare
              summary: Pod ml/greedy is outside its share (over_share).
  - name: a proof that takes a moment is quiet, and one that has failed is not
    interval: 1m
    input_series:
      - {series: 'vramshare_memory_cap_proved{node="a"}', values: 0 1x20}
      - {series: 'vramshare_memory_cap_proved{node="b"}', values: 0x21}
    alert_rule_test:
      - alertname: VramshareMemoryCapUnproved
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, node: b}
            exp_annotations:
              runbook_url: docs/operating.md#vramsharememorycapunproved
              summary: Pods run uncapped on node b. `kubectl vramshare doctor` says why.
  - name: a burst above a compute limit is quiet, and a lasting excess is not
    interval: 1m
    input_series:
      - {series: 'vramshare_pod_compute_limit_ratio{namespace="ml",pod="p",uuid="GPU-1"}', values: 0.3x70}
      - {series: 'vramshare_pod_utilization_ratio{namespace="ml",pod="p",uuid="GPU-1"}', values: 1 0.3x29 0.9x40}
    alert_rule_test:
      - {alertname: VramsharePodAboveComputeLimit, eval_time: 30m, exp_alerts: []}
      - alertname: VramsharePodAboveComputeLimit
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: p, uuid: GPU-1}
            exp_annotations:
              runbook_url: docs/operating.md#vramsharepodabovecomputelimit
              summary: The driver shows pod ml/p well above its compute limit, so its program is not taking turns.
  - name: a pod is idle only if all its cards are
    interval: 1m
    input_series:
      - {series: 'vramshare_pod_idle_seconds{namespace="ml",pod="notebook",card="0"}', values: 0+60x400}
      - {series: 'vramshare_pod_idle_seconds{namespace="ml",pod="trainer",card="0"}', values: 0+60x400}
      - {series: 'vramshare_pod_idle_seconds{namespace="ml",pod="trainer",card="1"}', values: 0x400}
      - {series: 'vramshare_pod_idle_seconds{namespace="ml",pod="half-known",card="0"}', values: 0+60x400}
      - {series: 'vramshare_pod_booked_bytes{namespace="ml",pod="half-known",card="1"}', values: 1x400}
    alert_rule_test:
      - {alertname: VramshareShareIdle, eval_time: 5h, exp_alerts: []}
      - alertname: VramshareShareIdle
        eval_time: 390m
        exp_alerts:
          - exp_labels: {severity: info, namespace: ml, pod: notebook}
            exp_annotations:
              runbook_url: docs/operating.md#vramshareshareidle
              summary: Pod ml/notebook has held GPU memory for over 6 hours with no work on its cards.
  - name: preemptions and claims
    interval: 1m
    input_series:
      - {series: 'vramshare_oldest_claim_seconds{cause="preemption"}', values: 0+60x100}
      - {series: 'vramshare_oldest_claim_seconds{cause="long_wait"}', values: 0+60x100}
      - {series: vramshare_preemptions_total, values: 0+1x100}
    alert_rule_test:
      - {alertname: VramsharePreemptionStuck, eval_time: 9m, exp_alerts: []}
      - alertname: VramsharePreemptionStuck
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              runbook_url: docs/operating.md#vramsharepreemptionstuck
              summary: A pod has waited over 10 minutes for its victims to leave. Run kubectl vramshare status.
      - {alertname: VramsharePreemptionsFrequent, eval_time: 40m, exp_alerts: []}
      - alertname: VramsharePreemptionsFrequent
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              runbook_url: docs/operating.md#vramsharepreemptionsfrequent
              summary: Over 50 pods were preempted in an hour, and their work may be lost. Add cards, or review the priorities.
      - {alertname: VramshareCardsDrainingLong, eval_time: 25m, exp_alerts: []}
      - alertname: VramshareCardsDrainingLong
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              runbook_url: docs/operating.md#vramsharecardsdraininglong
              summary: Cards have been draining for a waiting pod for over 30 minutes. Run kubectl vramshare status.
  - name: a pod that the scheduler keeps refusing is reported, though it is between two tries at some scrapes
    interval: 1m
    input_series:
      - {series: 'vramshare_longest_start_delay_seconds{cause="not_bound"}', values: 0+60x13 0 900+60x10}
      - {series: 'vramshare_longest_start_delay_seconds{cause="not_started"}', values: 0x5 300+60x3 0x20}
    alert_rule_test:
      - {alertname: VramsharePodNotStarting, eval_time: 14m, exp_alerts: []}
      - alertname: VramsharePodNotStarting
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, cause: not_bound}
            exp_annotations:
              runbook_url: docs/operating.md#vramsharepodnotstarting
              summary: A pod that lacks no GPU memory has not started (not_bound). `kubectl vramshare doctor` names it.
