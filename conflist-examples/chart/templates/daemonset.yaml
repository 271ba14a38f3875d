{{- $image := .Values.image }}
{{- $port := regexFind "[0-9]+$" (dig "listen" ":9642" .Values.flags | toString) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gangway
  namespace: {{ .Release.Namespace }}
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
      {{- if $port }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ quote $port }}
      {{- end }}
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
      {{- with $image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: agent
          image: {{ printf "%s:%v" $image.repository ($image.tag | default .Chart.AppVersion) | toYaml }}
          imagePullPolicy: {{ $image.pullPolicy | default (hasPrefix "gangway.invalid/" $image.repository | ternary "Never" "IfNotPresent") }}
          args:
            {{- range $name, $given := .Values.flags }}
            {{- range (kindIs "slice" $given | ternary $given (list $given)) }}
            - {{ printf "--%s=%v" $name . | toYaml }}
            {{- end }}
            {{- end }}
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
            {{- if include "gangway.patchesNodes" . }}
            # Before Kubernetes 1.30 nothing confines the agent's right to patch nodes. Such a cluster
            # does not know this field either, and refuses the DaemonSet. Use the Helm chart there.
            appArmorProfile: {type: Unconfined}
            {{- end }}
          {{- if $port }}
          ports:
            - name: metrics
              containerPort: {{ $port }}
          readinessProbe:
            httpGet:
              # kubelet would go on asking at an address that the node has given up.
              host: 127.0.0.1
              path: /readyz
              port: metrics
            periodSeconds: 2
          {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
