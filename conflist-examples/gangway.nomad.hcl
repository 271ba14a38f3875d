# Makes the clients of a Nomad cluster one network, for jobs with mode = "cni/cluster".
# Each client needs gangway installed, and the raw_exec driver. See docs/nomad.md.
#
#   nomad namespace apply gangway
#   nomad acl policy apply -namespace gangway -job gangway gangway gangway.acl.hcl   # only with ACLs
#   nomad job run gangway.nomad.hcl

variable "agent" {
  description = "The path of gangway-agent on the clients, or its name in Nomad's PATH"
  type        = string
  default     = "gangway-agent"
}

variable "cidrs" {
  description = "The ranges of which each client gets a /24 or a /64, one of each family at most"
  type        = list(string)
  default     = ["10.46.0.0/16"]
}

variable "bridge" {
  description = "Whether mode = \"bridge\" jobs join the cluster too. It needs gangway install --drop-in"
  type        = bool
  default     = false
}

variable "dns" {
  description = "Whether jobs find services by name, as db.team-a.service.nomad"
  type        = bool
  default     = true
}

variable "flags" {
  description = "More flags of gangway-agent nomad, such as --cni-conf-dir=/etc/cni/net.d"
  type        = list(string)
  default     = []
}

job "gangway" {
  namespace = "gangway"
  type      = "system"
  node_pool = "all"
  priority  = 100

  constraint {
    attribute = "${attr.kernel.name}"
    value     = "linux"
  }

  group "agent" {
    # A system job would otherwise give up after two restarts.
    restart {
      mode     = "delay"
      attempts = 10
      interval = "30s"
      delay    = "1s"
    }

    task "agent" {
      driver = "raw_exec"
      user   = "root"

      identity {
        env = true
      }

      config {
        command = var.agent
        args = concat([
          "nomad",
          "--cidrs=${join(",", var.cidrs)}",
          "--bridge=${var.bridge}",
          "--dns=${var.dns}",
          "--node=$${node.unique.name}",
          "--address=$${attr.unique.network.ip-address}",
          "--nomad-version=$${attr.nomad.version}",
        ], var.flags)
      }

      resources {
        cpu    = 50
        memory = 128
      }
    }
  }
}
