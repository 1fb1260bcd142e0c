{{- define "gpuyard.metadata" -}}
name: {{ .Release.Name }}-{{ .part }}
namespace: {{ .Release.Namespace }}
labels: {{- include "gpuyard.labels" . | nindent 2 }}
{{- end }}

{{- define "gpuyard.isDra" -}}
{{- if not (has .Values.mode (list "classic" "dra")) }}{{ fail "mode must be classic or dra" }}{{ end }}
{{- if eq .Values.mode "dra" }}true{{ end }}
{{- end }}

{{/* Under dra only unchanged pods ask by a resource's name, so that is NVIDIA's unless another was chosen. */}}
{{- define "gpuyard.resource" -}}
{{ ternary "nvidia.com/gpu" .Values.resource (and (eq .Values.mode "dra") (eq .Values.resource "gpuyard.io/gpu")) }}
{{- end }}

{{- define "gpuyard.labels" -}}
app.kubernetes.io/name: gpuyard
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/component: {{ .part }}
{{- end }}

{{- define "gpuyard.pod" -}}
serviceAccountName: {{ .Release.Name }}-{{ .part }}
hostNetwork: {{ .Values.hostNetwork }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{- define "gpuyard.container" -}}
image: {{ required "set `image` to one that was built from deploy/Containerfile" .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
command: [/usr/bin/gpuyard, kube, {{ .part }}, "--namespace={{ .Release.Namespace }}", "--resource={{ include "gpuyard.resource" . }}"]
{{- end }}

{{- define "gpuyard.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65534
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A service account, with `clusterRules` everywhere, and in this namespace `localRules`, or `leaseVerbs` on Leases. */}}
{{- define "gpuyard.access" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpuyard.metadata" . | nindent 2 }}
{{- $leases := list (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "verbs" .leaseVerbs) }}
{{- range $kind, $rules := dict "Role" (ternary .localRules $leases (empty .leaseVerbs)) "ClusterRole" .clusterRules }}
{{- if $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $.Release.Name }}-{{ $.part }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
rules: {{ toJson $rules }}
---
{{ include "gpuyard.binding" (merge (dict "kind" $kind "role" (printf "%s-%s" $.Release.Name $.part)) $) }}
{{- end }}
{{- end }}
{{- end }}

{{/* What the extender and the rebalancer watch, beside pods and nodes. */}}
{{- define "gpuyard.queueRules" }}
- {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
- {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
- {apiGroups: [scheduling.x-k8s.io], resources: [podgroups], verbs: [list, watch]}
{{- end }}

{{- define "gpuyard.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  name: {{ .role | replace "system:" (printf "%s-as-" .Release.Name) }}
  {{- if eq .kind "Role" }}
  namespace: {{ .Release.Namespace }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .kind }}, name: {{ quote .role }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-{{ .part }}, namespace: {{ .Release.Namespace }}}
{{- end }}
