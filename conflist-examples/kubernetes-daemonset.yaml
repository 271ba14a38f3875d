# A cluster's pod network and NetworkPolicy. docs/kubernetes.md says how to get
# the image to the nodes, and lists the flags.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gangway
  namespace: kube-system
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
      serviceAccountName: gangway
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
          image: localhost/gangway:0.3.0
          imagePullPolicy: IfNotPresent
          args:
            - --tunnel=auto
            - --network-policy=true
            - --cni-bin-dir=/opt/cni/bin
            - --cni-conf-dir=/etc/cni/net.d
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
