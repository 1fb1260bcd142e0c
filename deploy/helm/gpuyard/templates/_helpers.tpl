{{- define "gpuyard.metadata" -}}
name: {{ .Release.Name }}-{{ .part }}
namespace: {{ .Release.Namespace }}
labels: {{- include "gpuyard.labels" . | nindent 2 }}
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
command: [/usr/bin/gpuyard, kube, {{ .part }}, "--namespace={{ .Release.Namespace }}", "--resource={{ .Values.resource }}"]
{{- end }}

{{- define "gpuyard.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65534
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A service account, with `clusterRules` everywhere and `leaseVerbs` on this namespace's Leases. */}}
{{- define "gpuyard.access" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpuyard.metadata" . | nindent 2 }}
{{- $leases := list (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "verbs" .leaseVerbs) }}
{{- range $kind, $rules := dict "Role" $leases "ClusterRole" .clusterRules }}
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
