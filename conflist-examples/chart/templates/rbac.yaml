apiVersion: v1
kind: ServiceAccount
metadata:
  name: gangway
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gangway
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
  name: gangway
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gangway
subjects:
  - kind: ServiceAccount
    name: gangway
    namespace: {{ .Release.Namespace }}
