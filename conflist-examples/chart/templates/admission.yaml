{{- if include "gangway.patchesNodes" . -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gangway
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes/status]
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:gangway-agent"
  variables:
    - name: both
      expression: "[dyn(object), dyn(oldObject)]"
    - name: annotations
      expression: variables.both.map(node, node.metadata.?annotations.orValue({}))
    - name: conditions
      expression: variables.both.map(node, node.status.?conditions.orValue([]).filter(c, c.type != "NetworkUnavailable"))
  validations:
    - message: gangway's agent may change only its own node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([]) == [object.metadata.name]
    - message: gangway's agent may change only its own annotation
      expression: >-
        variables.both.all(a, variables.both.all(b,
          a.metadata.all(k, k in ["annotations", "managedFields"] || a.metadata[?k] == b.metadata[?k]))) &&
        variables.annotations.all(a, variables.annotations.all(b,
          a.all(k, k == "gangway-cni.github.io/pod-addresses" || a[?k] == b[?k])))
    - message: gangway's agent may change only the condition NetworkUnavailable
      expression: >-
        variables.both.all(a, variables.both.all(b,
          a.status.all(k, k == "conditions" || a.status[?k] == b.status[?k]))) &&
        variables.conditions[0] == variables.conditions[1]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gangway
spec:
  policyName: gangway
  validationActions: [Deny]
{{- end }}
