{{- define "gpuyard.steeringRules" }}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
- {apiGroups: [resource.k8s.io], resources: [resourceslices, resourceclaims, resourceclaimtemplates], verbs: [get, list, watch]}
{{- end }}
{{- $isDra := include "gpuyard.isDra" . }}
{{- $webhook := .Values.webhook }}
{{- if ternary $webhook.enabled $isDra (kindIs "bool" $webhook.enabled) }}
{{- $ := dict "part" "webhook" "Release" .Release "Values" .Values }}
{{- $name := printf "%s-webhook" .Release.Name }}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $tls }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $authority := genCA "gpuyard" 3650 }}
{{- $made := genSignedCert $host nil (list $host) 3650 $authority }}
{{- $tls = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $made.Cert) "tls.key" (b64enc $made.Key) }}
{{- end }}
{{- $rules := dict }}
{{- if $isDra }}
{{- /* It makes a claim only as a dry run, to see whether the cluster has prioritized lists. */}}
{{- $probe := dict "apiGroups" (list "resource.k8s.io") "resources" (list "resourceclaims") "verbs" (list "create") }}
{{- $rules = dict "localRules" (list $probe) "clusterRules" (include "gpuyard.steeringRules" $ | fromYamlArray) }}
{{- end }}
{{ include "gpuyard.access" (merge $rules $) }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata: {{- include "gpuyard.metadata" $ | nindent 2 }}
data: {{ toJson $tls }}
---
apiVersion: v1
kind: Service
metadata: {{- include "gpuyard.metadata" $ | nindent 2 }}
spec:
  selector: {{- include "gpuyard.labels" $ | nindent 4 }}
  ports:
    - {name: https, port: {{ $webhook.port }}}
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
      annotations:
        gpuyard.io/certificate: {{ get $tls "tls.crt" | sha256sum }}
    spec:
      {{- include "gpuyard.pod" $ | nindent 6 }}
      nodeSelector: {{ toJson .Values.scheduler.nodeSelector }}
      tolerations: {{ toJson .Values.scheduler.tolerations }}
      containers:
        - name: webhook
          {{- include "gpuyard.container" $ | nindent 10 }}
          args:
            - --mode={{ .Values.mode }}
            - --scheduler-name={{ .Values.schedulerName }}
            - --listen=:{{ $webhook.port }}
            - --metrics=:{{ $webhook.metricsPort }}
            - --certificate=/etc/gpuyard/tls
          ports:
            - {name: https, containerPort: {{ $webhook.port }}}
            - {name: metrics, containerPort: {{ $webhook.metricsPort }}}
          livenessProbe: {httpGet: {path: /healthz, port: https, scheme: HTTPS}, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /healthz, port: https, scheme: HTTPS}}
          resources: {{ toJson $webhook.resources }}
          securityContext: {{- include "gpuyard.unprivileged" $ | nindent 12 }}
          volumeMounts:
            - {name: tls, mountPath: /etc/gpuyard/tls, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: {{ $name }}}}
---
{{- $asks := printf "(object.spec.containers + (has(object.spec.initContainers) ? object.spec.initContainers : [])).exists(c, has(c.resources) && has(c.resources.limits) && c.resources.limits.exists(r, r == '%s' || r.startsWith('nvidia.com/mig-')))" (include "gpuyard.resource" $) }}
{{- $hooks := list (dict "group" "" "resource" "pods" "wanted" (ternary $asks (printf "has(object.spec.resourceClaims) || %s" $asks) (empty $isDra))) }}
{{- if $isDra }}
{{- $hooks = append $hooks (dict "group" "resource.k8s.io" "resource" "resourceclaims" "wanted" "has(object.metadata.ownerReferences)") }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}
webhooks:
  {{- range $hooks }}
  - name: {{ .resource }}.gpuyard.io
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    # While it is down, these go through unchanged, and it is asked about nothing else.
    failurePolicy: Ignore
    timeoutSeconds: 2
    matchConditions:
      - {name: wants-gpus, expression: {{ quote .wanted }}}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, {{ $.Release.Namespace }}]}
    rules:
      - {apiGroups: [{{ quote .group }}], apiVersions: [v1], operations: [CREATE], resources: [{{ .resource }}]}
    clientConfig:
      caBundle: {{ get $tls "ca.crt" }}
      service: {name: {{ $name }}, namespace: {{ $.Release.Namespace }}, port: {{ $webhook.port }}, path: /mutate}
  {{- end }}
{{- end }}
