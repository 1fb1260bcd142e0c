{{- $ := dict "part" "node" "Release" .Release "Values" .Values }}
{{- $node := .Values.node }}
{{- define "gpuyard.nodeRules" }}
- {apiGroups: [""], resources: [pods], verbs: [get, list]}
- {apiGroups: [""], resources: [nodes], verbs: [get{{ if .labels }}, patch{{ end }}]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- if .evictOveruse }}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
{{- end }}
{{- end }}
{{ include "gpuyard.access" (merge (dict "leaseVerbs" (list "get" "create" "update") "clusterRules" (include "gpuyard.nodeRules" $node | fromYamlArray)) $) }}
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
            - --shares={{ $node.shares }}
            - --report-every={{ $node.reportEvery }}
            {{- with $node.cdi }}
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
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- range $node.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ $node.port }}}
          livenessProbe: {httpGet: {path: /health, port: metrics}, periodSeconds: 30, failureThreshold: 10}
          readinessProbe: {httpGet: {path: /, port: metrics}}
          resources: {{ toJson $node.resources }}
          # Root only to own the kubelet's folders, with no capability.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: {{ toJson $node.capabilities }}}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- range $node.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        # The kubelet keeps this one here whatever its --root-dir.
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
        - {name: pod-resources, hostPath: {path: {{ $node.kubeletDir }}/pod-resources}}
        {{- range $node.volumes }}
        - {{ toJson . }}
        {{- end }}
