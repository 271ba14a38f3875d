# The .deb and .rpm. scripts/dist.sh runs nfpm in a folder laid out as the
# tarball is, and sets the variables.
name: gangway
arch: ${PACKAGE_ARCH}
version: ${VERSION}
section: net
priority: optional
homepage: https://github.com/gangway-cni/gangway
maintainer: The gangway authors <gangway-cni@users.noreply.github.com>
license: Apache-2.0
description: |
  CNI plugin for egress and published ports
  One binary that does the work of the bridge, host-local, firewall and portmap
  plugins, for Nomad and Kubernetes.
recommends:
  - iptables
rpm:
  buildhost: reproducible
scripts:
  postinstall: ../postinstall.sh
  preremove: ../preremove.sh
  postremove: ../postremove.sh
contents:
  - {src: gangway, dst: /opt/cni/bin/gangway}
  - {src: /opt/cni/bin/gangway, dst: /usr/bin/gangway, type: symlink}
  - {src: gangway-agent, dst: /usr/bin/gangway-agent}
  - {src: man/*, dst: /usr/share/man/man1/}
  - {src: systemd/gangway-repair.service, dst: /usr/lib/systemd/system/gangway-repair.service}
  - {src: systemd/10-gangway.network, dst: /usr/lib/systemd/network/10-gangway.network}
  - {src: NetworkManager/10-gangway.conf, dst: /usr/lib/NetworkManager/conf.d/10-gangway.conf}
  - {src: completions/gangway.bash, dst: /usr/share/bash-completion/completions/gangway}
  - {src: completions/gangway.fish, dst: /usr/share/fish/vendor_completions.d/gangway.fish}
  - {src: completions/gangway.zsh, dst: /usr/share/zsh/vendor-completions/_gangway, packager: deb}
  - {src: completions/gangway.zsh, dst: /usr/share/zsh/site-functions/_gangway, packager: rpm}
  # rpm removes only the folders that a package lists.
  - {dst: /usr/share/doc/gangway, type: dir}
  - {dst: /usr/share/licenses/gangway, type: dir, packager: rpm}
  - {src: ../copyright, dst: /usr/share/doc/gangway/copyright, packager: deb}
  - {src: ../changelog.gz, dst: /usr/share/doc/gangway/changelog.gz, packager: deb}
  - {src: ../lintian-overrides, dst: /usr/share/lintian/overrides/gangway, packager: deb}
  - {src: LICENSE, dst: /usr/share/licenses/gangway/LICENSE, packager: rpm, type: license}
  - {src: THIRD-PARTY-LICENSES, dst: /usr/share/doc/gangway/THIRD-PARTY-LICENSES}
  - {src: CHANGELOG.md, dst: /usr/share/doc/gangway/CHANGELOG.md}
  - {src: CONTRIBUTING.md, dst: /usr/share/doc/gangway/CONTRIBUTING.md}
  - {src: SECURITY.md, dst: /usr/share/doc/gangway/SECURITY.md}
  - {src: README.md, dst: /usr/share/doc/gangway/README.md}
  - {src: docs, dst: /usr/share/doc/gangway/docs, type: tree}
  - {src: conflist-examples, dst: /usr/share/doc/gangway/conflist-examples, type: tree}
