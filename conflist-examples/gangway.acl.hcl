# What the job in gangway.nomad.hcl may do: read the policies, and keep its own Variables.
namespace "gangway" {
  variables {
    path "gangway/*" {
      capabilities = ["read", "list"]
    }
    path "gangway/subnets/*" {
      capabilities = ["read", "list", "write", "destroy"]
    }
    path "gangway/policy-valid/*" {
      capabilities = ["read", "list", "write", "destroy"]
    }
  }
}
