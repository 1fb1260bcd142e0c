# promtool test rules alerts_test.yml
rule_files: [alerts.yml]

tests:
  - name: one GPU fails, and a broken driver is not blamed on each of its GPUs
    interval: 1m
    input_series:
      - {series: 'gpuyard_gpu_healthy{instance="a", gpu="0"}', values: 1 1 0x9}
      - {series: 'gpuyard_gpu_healthy{instance="a", gpu="1"}', values: 1x11}
      - {series: 'gpuyard_driver_up{instance="a"}', values: 1x11}
      - {series: 'gpuyard_gpu_healthy{instance="b", gpu="0"}', values: 0x11}
      - {series: 'gpuyard_driver_up{instance="b"}', values: 0x11}
    alert_rule_test:
      - {alertname: GpuOutOfUse, eval_time: 3m, exp_alerts: []}
      - alertname: GpuOutOfUse
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "0"}
            exp_annotations:
              summary: "GPU 0 on a is faulty, lost or not answering; `gpuyard metrics` says which."

  - name: the driver stumbles, and later stays down
    interval: 1m
    input_series:
      - {series: 'gpuyard_driver_up{instance="a"}', values: 1 0 1 0x9}
    alert_rule_test:
      - {alertname: GpuDriverDown, eval_time: 2m, exp_alerts: []}
      - alertname: GpuDriverDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: "The GPU driver on a fails or hangs; run `gpuyard doctor` there."

  - name: only the hardware's Xid alerts, and only while it is news
    interval: 1m
    input_series:
      - {series: 'gpuyard_gpu_xid_last_timestamp_seconds{instance="a", gpu="0", xid="48", cause="hardware"}', values: _ 60x30}
      - {series: 'gpuyard_gpu_xid_last_timestamp_seconds{instance="a", gpu="0", xid="31", cause="other"}', values: _ 60x30}
    alert_rule_test:
      - {alertname: GpuHardwareXid, eval_time: 20m, exp_alerts: []}
      - alertname: GpuHardwareXid
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "0", xid: "48", cause: hardware}
            exp_annotations:
              summary: "GPU 0 on a reported Xid 48, and needs a reset."

  - name: a remapping waits
    interval: 1m
    input_series:
      - {series: 'gpuyard_gpu_row_remap_pending{instance="a", gpu="0"}', values: 0 1x20}
    alert_rule_test:
      - {alertname: GpuRowRemapPending, eval_time: 10m, exp_alerts: []}
      - alertname: GpuRowRemapPending
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0"}
            exp_annotations:
              summary: "GPU 0 on a has bad memory that its next reset will replace."

  - name: heat alerts, and the power cap does not
    interval: 1m
    input_series:
      - {series: 'gpuyard_gpu_throttled{instance="a", gpu="0", reason="thermal"}', values: 0x10 1x20}
      - {series: 'gpuyard_gpu_throttled{instance="a", gpu="0", reason="power_cap"}', values: 1x31}
    alert_rule_test:
      - {alertname: GpuThrottled, eval_time: 15m, exp_alerts: []}
      - alertname: GpuThrottled
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0", reason: thermal}
            exp_annotations:
              summary: "GPU 0 on a is slowed (thermal); check its cooling and power."

  - name: a job sits idle
    interval: 1m
    input_series:
      - {series: 'gpuyard_job_idle_seconds{instance="a", user="u1", job_id="7"}', values: 0+60x40}
    alert_rule_test:
      - {alertname: JobHoldsGpuIdle, eval_time: 29m, exp_alerts: []}
      - alertname: JobHoldsGpuIdle
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: info, instance: a, user: u1, job_id: "7"}
            exp_annotations:
              summary: "u1's job 7 on a has held GPUs idle for half an hour."

  - name: stalls count once the host is full
    interval: 1m
    input_series:
      - {series: 'gpuyard_host_memory_pressure_ratio{instance="a"}', values: 0.5x30}
      - {series: 'gpuyard_host_memory_used_bytes{instance="a"}', values: 10x10 95x20}
      - {series: 'gpuyard_host_memory_total_bytes{instance="a"}', values: 100x30}
    alert_rule_test:
      - {alertname: HostMemoryPressure, eval_time: 10m, exp_alerts: []}
      - alertname: HostMemoryPressure
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a is short of RAM."

  - name: samples stop
    interval: 1m
    input_series:
      - {series: 'gpuyard_last_sample_timestamp_seconds{instance="a"}', values: 0+60x5 300x10}
    alert_rule_test:
      - {alertname: SamplingStuck, eval_time: 9m, exp_alerts: []}
      - alertname: SamplingStuck
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "The exporter on a answers, but has taken no sample for five minutes."

  - name: a pod outgrows its share
    interval: 1m
    input_series:
      - {series: 'gpuyard_pod_gpu_memory_exceeded{namespace="team", pod="train"}', values: 0x5 1x20}
    alert_rule_test:
      - {alertname: PodExceedsGpuMemory, eval_time: 8m, exp_alerts: []}
      - alertname: PodExceedsGpuMemory
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: team, pod: train}
            exp_annotations:
              summary: "Pod team/train uses more GPU memory than it asked for."

  - name: a pod waits long
    interval: 1m
    input_series:
      - {series: 'gpuyard_scheduler_wait_seconds', values: 3000+60x25}
    alert_rule_test:
      - {alertname: PodWaitsForGpus, eval_time: 8m, exp_alerts: []}
      - alertname: PodWaitsForGpus
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: "A pod has waited for GPUs for an hour; `kubectl describe pod` says why."

  - name: a node agent stops
    interval: 1m
    input_series:
      - {series: 'gpuyard_scheduler_closed_nodes', values: 0x5 2x20}
    alert_rule_test:
      - {alertname: GpuNodesClosed, eval_time: 8m, exp_alerts: []}
      - alertname: GpuNodesClosed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Some nodes take no GPU pod; their node agents' logs say why."

  - name: rounds stop
    interval: 1m
    input_series:
      - {series: 'gpuyard_rebalancer_last_round_timestamp_seconds', values: 0+60x5 300x20}
    alert_rule_test:
      - {alertname: RebalancerStuck, eval_time: 8m, exp_alerts: []}
      - alertname: RebalancerStuck
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The rebalancer has finished no round for ten minutes."
