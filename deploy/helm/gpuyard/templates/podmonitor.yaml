{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.podMonitor.labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuyard
      app.kubernetes.io/instance: {{ .Release.Name }}
  podMetricsEndpoints:
    # A series about a pod must keep that pod's name and namespace, and not get the agent's.
    - port: metrics
      honorLabels: true
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
