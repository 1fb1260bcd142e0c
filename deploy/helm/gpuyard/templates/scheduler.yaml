{{- define "gpuyard.schedulerConfig" -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection:
  leaderElect: {{ gt (int .Values.scheduler.replicas) 1 }}
  resourceNamespace: {{ .Release.Namespace }}
  resourceName: {{ .Release.Name }}-scheduler
percentageOfNodesToScore: 100
profiles:
  - schedulerName: {{ .Values.schedulerName }}
    plugins:
      # It doesn't see GPUs, so it would delete pods for their CPUs on one full node after another.
      multiPoint: {disabled: [{name: DefaultPreemption}]}
      # The extender gives up to 2,000 points. A pod's own preferences outrank that, and it outranks the rest.
      score:
        enabled:
          - {name: TaintToleration, weight: 3000}
          - {name: NodeAffinity, weight: 2000}
          - {name: InterPodAffinity, weight: 2000}
          - {name: PodTopologySpread, weight: 2000}
    pluginConfig:
      # Replicas are spread only if they ask to be.
      - {name: PodTopologySpread, args: {defaultingType: List}}
extenders:
  - urlPrefix: http://127.0.0.1:9401
    filterVerb: filter
    prioritizeVerb: prioritize
    bindVerb: bind
    weight: 20
    nodeCacheCapable: true
    httpTimeout: 30s
    # It is asked only about pods that want these, so no other pod depends on it.
    managedResources:
      - {name: {{ .Values.resource }}}
      - {name: gpuyard.io/gpu-memory, ignoredByScheduler: true}
      # There is no wildcard. A profile that isn't here is counted by kube-scheduler, and booked by the node agent.
      {{- range $slices := list 1 2 3 4 7 }}
      {{- range list 5 6 10 12 16 18 20 23 24 35 40 45 47 48 71 80 90 94 96 141 180 }}
      - {name: nvidia.com/mig-{{ $slices }}g.{{ . }}gb, ignoredByScheduler: true}
      {{- end }}
      {{- end }}
{{- end }}
{{- if not (include "gpuyard.isDra" .) }}
{{- $version := regexFind "^v[0-9]+[.][0-9]+[.][0-9]+" .Capabilities.KubeVersion.Version }}
{{- $ := dict "part" "scheduler" "Release" .Release "Values" .Values }}
{{- $scheduler := .Values.scheduler }}
{{ include "gpuyard.access" (merge (dict "leaseVerbs" (list "get" "list" "watch" "create" "update") "clusterRules" (include "gpuyard.queueRules" $ | fromYamlArray)) $) }}
{{- range list "system:kube-scheduler" "system:volume-scheduler" }}
---
{{ include "gpuyard.binding" (merge (dict "kind" "ClusterRole" "role" .) $) }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpuyard.metadata" $ | nindent 2 }}
data:
  config.yaml: | {{- include "gpuyard.schedulerConfig" $ | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpuyard.metadata" $ | nindent 2 }}
spec:
  replicas: {{ $scheduler.replicas }}
  {{- if le (int $scheduler.replicas) 1 }}
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {{- include "gpuyard.labels" $ | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpuyard.labels" $ | nindent 8 }}
      annotations:
        gpuyard.io/config: {{ include "gpuyard.schedulerConfig" $ | sha256sum }}
    spec:
      {{- include "gpuyard.pod" $ | nindent 6 }}
      nodeSelector: {{ toJson $scheduler.nodeSelector }}
      tolerations: {{ toJson $scheduler.tolerations }}
      containers:
        - name: kube-scheduler
          image: {{ $scheduler.image | default (printf "registry.k8s.io/kube-scheduler:%s" $version) | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command:
            - kube-scheduler
            - --config=/etc/gpuyard/config.yaml
            - --secure-port=10359
            - --authentication-skip-lookup
          livenessProbe: {httpGet: {path: /healthz, port: 10359, scheme: HTTPS}, initialDelaySeconds: 15, failureThreshold: 6}
          resources: {{ toJson $scheduler.resources }}
          securityContext: {{- include "gpuyard.unprivileged" $ | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/gpuyard, readOnly: true}
        - name: extender
          {{- include "gpuyard.container" $ | nindent 10 }}
          args:
            - --scheduler-name={{ .Values.schedulerName }}
            - --lock-time={{ $scheduler.lockTime }}
            - --metrics=:{{ $scheduler.port }}
          ports:
            - {name: metrics, containerPort: {{ $scheduler.port }}}
          livenessProbe: {exec: {command: [/usr/bin/gpuyard, kube, scheduler, --probe=healthz]}, timeoutSeconds: 6, failureThreshold: 6}
          readinessProbe: {exec: {command: [/usr/bin/gpuyard, kube, scheduler, --probe=readyz]}, timeoutSeconds: 6}
          resources: {{ toJson $scheduler.extenderResources }}
          securityContext: {{- include "gpuyard.unprivileged" $ | nindent 12 }}
      volumes:
        - {name: config, configMap: {name: {{ .Release.Name }}-scheduler}}
{{- end }}
