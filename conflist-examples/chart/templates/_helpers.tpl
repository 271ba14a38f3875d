{{- define "gangway.patchesNodes" -}}
{{- if and .Values.patchNodeStatus (semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version) }}true{{ end -}}
{{- end -}}
