# A web server on the network of nomad.conflist, published on port 8080.
# It needs busybox and the raw_exec driver on the client.
job "web" {
  group "web" {
    network {
      mode = "cni/mynet"

      port "http" {
        static = 8080
        to     = 80
      }
    }

    task "httpd" {
      driver = "raw_exec"

      config {
        command = "busybox"
        args    = ["httpd", "-f", "-p", "80", "-h", "${NOMAD_TASK_DIR}"]
      }

      template {
        destination = "local/index.html"
        data        = "Hello from {{ env \"NOMAD_JOB_NAME\" }}\n"
      }
    }
  }
}
