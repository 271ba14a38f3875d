# A cluster's pod network and NetworkPolicy, for Kubernetes 1.30 and later. See docs/kubernetes.md.
# "make manifest" writes this file from the Helm chart in conflist-examples/chart.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gangway-agent
  namespace: kube-system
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
  # The ValidatingAdmissionPolicy gangway confines this right. Never grant one without the other.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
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
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gangway
  namespace: kube-system
  labels:
    app.kubernetes.io/name: gangway
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gangway
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gangway
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9642"
    spec:
      serviceAccountName: gangway-agent
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      hostNetwork: true
      # The agent works in the node's own file system, which it finds by process 1.
      hostPID: true
      containers:
        - name: agent
          image: gangway.invalid/gangway:0.3.0
          imagePullPolicy: Never
          args:
            - --cni-bin-dir=/opt/cni/bin
            - --cni-conf-dir=/etc/cni/net.d
            - --listen=:9642
            - --network-policy=true
            - --tunnel=auto
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # A dead connection to the API server is then given up within 15 s, not 45.
            - {name: HTTP2_READ_IDLE_TIMEOUT_SECONDS, value: "5"}
            - {name: HTTP2_PING_TIMEOUT_SECONDS, value: "10"}
          securityContext:
            privileged: true
            # Before Kubernetes 1.30 nothing confines the agent's right to patch nodes. Such a cluster
            # does not know this field either, and refuses the DaemonSet. Use the Helm chart there.
            appArmorProfile: {type: Unconfined}
          ports:
            - name: metrics
              containerPort: 9642
          readinessProbe:
            httpGet:
              # kubelet would go on asking at an address that the node has given up.
              host: 127.0.0.1
              path: /readyz
              port: metrics
            periodSeconds: 2
          resources:
            requests:
              cpu: 10m
              memory: 40Mi
          terminationMessagePolicy: FallbackToLogsOnError
---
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
      expression: request.userInfo.username == "system:serviceaccount:kube-system:gangway-agent"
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
