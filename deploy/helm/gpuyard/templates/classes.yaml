{{- if include "gpuyard.isDra" . }}
{{- range $type := list "gpu" "mig" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $type }}.gpuyard.io
spec:
  {{- if eq $type "gpu" }}
  # The API server drops this without the gate DRAExtendedResource.
  extendedResourceName: {{ include "gpuyard.resource" $ }}
  {{- end }}
  selectors:
    - cel:
        expression: device.driver == 'gpu.gpuyard.io' && device.attributes['gpu.gpuyard.io'].type == '{{ $type }}'
{{- end }}
{{- end }}
