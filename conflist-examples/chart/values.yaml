image:
  # No registry can have this name, so only an image that you load on a node has it.
  repository: gangway.invalid/gangway
  # The default is the chart's release.
  tag: ""
  # The default is Never for the name above, and IfNotPresent for any other.
  pullPolicy: ""
  # Names of Secrets for your registry.
  pullSecrets: []

# Any flag of gangway-agent, without its dashes. A list repeats the flag.
# docs/kubernetes.md has them all.
flags:
  tunnel: auto
  network-policy: true
  cni-bin-dir: /opt/cni/bin
  cni-conf-dir: /etc/cni/net.d
  listen: ":9642"
  ingress-cidr: []

# Lets each agent patch its own Node's status. Before Kubernetes 1.30 nothing
# could confine that right, and the chart leaves it out.
patchNodeStatus: true

resources:
  requests:
    cpu: 10m
    memory: 40Mi
