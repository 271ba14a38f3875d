# Pi-hole under the Docker driver, on the network of nomad.conflist. Its web
# page is on the client's port 80, and its DNS server on port 53.
job "pihole" {
  group "pihole" {
    network {
      mode = "cni/mynet"

      port "http" {
        static = 80
        to     = 80
      }
      port "dns" {
        static = 53
        to     = 53
      }

      # For a fixed address, on Nomad 1.8.2 or later:
      # cni { args = { IP = "172.22.0.53" } }
    }

    task "pihole" {
      driver = "docker"

      config {
        image = "pihole/pihole:2025.08.0"
      }

      # Clients keep their own addresses, which Pi-hole would not take for local.
      env {
        FTLCONF_dns_listeningMode = "all"
      }
    }
  }
}
