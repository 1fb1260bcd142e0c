groups:
  - name: gpuyard
    rules:
      - alert: GpuOutOfUse
        expr: gpuyard_gpu_healthy == 0 unless on (instance) gpuyard_driver_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is faulty, lost or not answering; `gpuyard metrics` says which."

      - alert: GpuDriverDown
        expr: gpuyard_driver_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The GPU driver on {{ $labels.instance }} fails or hangs; run `gpuyard doctor` there."

      # A code's series begins with its first error, which increase() would miss.
      - alert: GpuHardwareXid
        expr: time() - gpuyard_gpu_xid_last_timestamp_seconds{cause="hardware"} < 900
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} reported Xid {{ $labels.xid }}, and needs a reset."

      - alert: GpuRowRemapPending
        expr: gpuyard_gpu_row_remap_pending == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has bad memory that its next reset will replace."

      - alert: GpuThrottled
        expr: avg_over_time(gpuyard_gpu_throttled{reason!="power_cap"}[10m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is slowed ({{ $labels.reason }}); check its cooling and power."

      - alert: JobHoldsGpuIdle
        expr: gpuyard_job_idle_seconds > 1800
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.user }}'s job {{ $labels.job_id }} on {{ $labels.instance }} has held GPUs idle for half an hour."

      - alert: HostMemoryPressure
        expr: gpuyard_host_memory_pressure_ratio > 0.2 and gpuyard_host_memory_used_bytes / gpuyard_host_memory_total_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of RAM."

      - alert: SamplingStuck
        expr: time() - gpuyard_last_sample_timestamp_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: "The exporter on {{ $labels.instance }} answers, but has taken no sample for five minutes."

      - alert: PodExceedsGpuMemory
        expr: gpuyard_pod_gpu_memory_exceeded == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pod {{ $labels.namespace }}/{{ $labels.pod }} uses more GPU memory than it asked for."

      - alert: PodWaitsForGpus
        expr: gpuyard_scheduler_wait_seconds > 3600
        labels: {severity: info}
        annotations:
          summary: "A pod has waited for GPUs for an hour; `kubectl describe pod` says why."

      - alert: GpuNodesClosed
        expr: gpuyard_scheduler_closed_nodes > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Some nodes take no GPU pod; their node agents' logs say why."

      - alert: RebalancerStuck
        expr: time() - gpuyard_rebalancer_last_round_timestamp_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: "The rebalancer has finished no round for ten minutes."
