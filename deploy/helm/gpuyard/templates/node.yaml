{{- $ := dict "part" "node" "Release" .Release "Values" .Values }}
{{- $node := .Values.node }}
{{- $folders := dict "fixed-specs" "/etc/cdi" "specs" "/var/run/cdi" "ledgers" "/var/run/gpuyard-kube" "state" "/var/lib/gpuyard-kube" }}
{{- $isDra := include "gpuyard.isDra" . }}
{{- define "gpuyard.nodeRules" }}
- {apiGroups: [""], resources: [nodes], verbs: [get{{ if .Values.node.labels }}, patch{{ end }}]}
{{- if include "gpuyard.isDra" . }}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims, deviceclasses], verbs: [get]}
{{- else }}
- {apiGroups: [""], resources: [pods], verbs: [get, list]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- if .Values.node.evictOveruse }}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
{{- end }}
{{- end }}
{{- end }}
{{- $leaseVerbs := ternary (list "get" "create" "update") list (empty $isDra) }}
{{ include "gpuyard.access" (merge (dict "leaseVerbs" $leaseVerbs "clusterRules" (include "gpuyard.nodeRules" $ | fromYamlArray)) $) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpuyard.metadata" $ | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "gpuyard.labels" $ | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpuyard.labels" $ | nindent 8 }}
    spec:
      {{- include "gpuyard.pod" $ | nindent 6 }}
      priorityClassName: system-node-critical
      # The driver gives the host's pids, and they say whose GPU memory is whose.
      hostPID: true
      nodeSelector: {{ toJson $node.nodeSelector }}
      tolerations: {{ toJson $node.tolerations }}
      {{- with $node.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      containers:
        - name: node
          {{- include "gpuyard.container" $ | nindent 10 }}
          args:
            - --listen=:{{ $node.port }}
            - --mode={{ $.Values.mode }}
            - --guard={{ $node.guard }}
            - --shares={{ $node.shares }}
            - --report-every={{ $node.reportEvery }}
            {{- /* Pods lack the runtime class, so without CDI they would start with no GPU. */}}
            {{- with $node.cdi | default (and $node.runtimeClassName "any") }}
            - --cdi={{ . }}
            {{- end }}
            {{- range $flag, $isOn := dict "evict-overuse" $node.evictOveruse "no-labels" (not $node.labels) "dcgm" $node.dcgm }}
            {{- if $isOn }}
            - --{{ $flag }}
            {{- end }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- if $node.mig }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- range $node.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ $node.port }}}
          livenessProbe: {httpGet: {path: /health, port: metrics}, periodSeconds: 30, failureThreshold: 10}
          readinessProbe: {httpGet: {path: /, port: metrics}}
          resources: {{ toJson $node.resources }}
          # Root only to own the kubelet's folders, with no capability but what MIG needs.
          securityContext:
            runAsUser: 0
            # Kubernetes lets nothing with SYS_ADMIN say otherwise.
            allowPrivilegeEscalation: {{ $node.mig }}
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: {{ concat $node.capabilities (ternary (list "SYS_ADMIN") list $node.mig) | toJson }}}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            {{- if $isDra }}
            - {name: plugins-registry, mountPath: /var/lib/kubelet/plugins_registry}
            {{- end }}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- range $name, $path := $folders }}
            - {name: {{ $name }}, mountPath: {{ $path }}, readOnly: {{ eq $name "fixed-specs" }}}
            {{- end }}
            {{- range $node.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- if $isDra }}
        - {name: plugins-registry, hostPath: {path: {{ $node.kubeletDir }}/plugins_registry}}
        {{- end }}
        # The kubelet keeps this one here whatever its --root-dir.
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
        - {name: pod-resources, hostPath: {path: {{ $node.kubeletDir }}/pod-resources}}
        {{- range $name, $path := $folders }}
        - {name: {{ $name }}, hostPath: {path: {{ $path }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- range $node.volumes }}
        - {{ toJson . }}
        {{- end }}
