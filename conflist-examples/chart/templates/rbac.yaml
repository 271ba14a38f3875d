{{- /*
The agents of 0.2.0 run on as "gangway" when a cluster before 1.30 refuses the
manifest's DaemonSet and admission policy. That account must gain no right.
*/ -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gangway-agent
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gangway-agent
rules:
  - apiGroups: [""]
    resources: [nodes, pods, namespaces]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  {{- if include "gangway.patchesNodes" . }}
  # The ValidatingAdmissionPolicy gangway confines this right. Never grant one without the other.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gangway-agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gangway-agent
subjects:
  - kind: ServiceAccount
    name: gangway-agent
    namespace: {{ .Release.Namespace }}
