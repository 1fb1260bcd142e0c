{{- if and .Values.rebalance.enabled (not (include "gpuyard.isDra" .)) }}
{{- $ := dict "part" "rebalance" "Release" .Release "Values" .Values }}
{{- $rebalance := .Values.rebalance }}
{{ include "gpuyard.access" (merge (dict "leaseVerbs" (list "get" "list" "watch" "update") "clusterRules" (include "gpuyard.rebalanceRules" $ | fromYamlArray)) $) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpuyard.metadata" $ | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "gpuyard.labels" $ | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpuyard.labels" $ | nindent 8 }}
    spec:
      {{- include "gpuyard.pod" $ | nindent 6 }}
      nodeSelector: {{ toJson .Values.scheduler.nodeSelector }}
      tolerations: {{ toJson .Values.scheduler.tolerations }}
      containers:
        - name: rebalance
          {{- include "gpuyard.container" $ | nindent 10 }}
          args:
            - --scheduler-name={{ .Values.schedulerName }}
            - --metrics=:{{ $rebalance.port }}
            - --every={{ $rebalance.every }}
            - --patience={{ $rebalance.patience }}
            - --hold={{ $rebalance.hold }}
            {{- if $rebalance.dryRun }}
            - --dry-run
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ $rebalance.port }}}
          resources: {{ toJson $rebalance.resources }}
          securityContext: {{- include "gpuyard.unprivileged" $ | nindent 12 }}
{{- end }}
{{- define "gpuyard.rebalanceRules" }}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
- {apiGroups: [""], resources: [events, pods/eviction], verbs: [create]}
{{- include "gpuyard.queueRules" . }}
{{- end }}
