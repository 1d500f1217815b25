# packaging/build.sh reads this file in a staging directory that holds the binary and the generated files.
name: langbox
arch: ${ARCH}
version: ${PACKAGE_VERSION}
version_schema: none
release: "1"
section: admin
priority: optional
maintainer: ${MAINTAINER}
changelog: changelog.yaml
license: NOASSERTION
description: |
  Sandboxes for LangBot's commands, skills and MCP servers
  A drop-in replacement for the Box Runtime of LangBot. It runs an agent's shell
  commands and stdio MCP servers in jails or containers, under memory, PID and
  CPU limits, as the user that LangBot runs as.
umask: 0o022
recommends: [e2fsprogs, python3]
suggests: [containerd, nsjail]

overrides:
  deb:
    depends: [passwd]
    scripts: {postinstall: packaging/deb/postinst, preremove: packaging/deb/prerm, postremove: packaging/deb/postrm}
  rpm:
    scripts: {postinstall: packaging/rpm/post, preremove: packaging/rpm/preun, postremove: packaging/rpm/postun}

rpm:
  group: System/Daemons
  buildhost: localhost

contents:
  - {src: langbox, dst: /usr/bin/langbox, file_info: {mode: 0755}}
  - {src: packaging/config.yaml, dst: /etc/langbox/config.yaml, type: config|noreplace, file_info: {mode: 0640}}
  - {src: packaging/sysusers.conf, dst: /usr/lib/sysusers.d/langbox.conf}
  - {src: packaging/apparmor, dst: /usr/share/langbox/apparmor}
  - {src: packaging/setup.sh, dst: /usr/share/langbox/setup, file_info: {mode: 0755}}
  - {src: sitecustomize.py, dst: /usr/share/langbox/hook/sitecustomize.py}
  - {src: units/system/*, dst: /usr/lib/systemd/system/}
  - {src: units/user/*, dst: /usr/lib/systemd/user/}
  - {src: manual/bash, dst: /usr/share/bash-completion/completions/langbox}
  - {src: manual/fish, dst: /usr/share/fish/vendor_completions.d/langbox.fish}

  - {packager: deb, src: docs/*.md, dst: /usr/share/doc/langbox/}
  - {packager: deb, src: manual/man.gz, dst: /usr/share/man/man1/langbox.1.gz}
  - {packager: deb, src: manual/zsh, dst: /usr/share/zsh/vendor-completions/_langbox}
  - {packager: deb, src: packaging/deb/copyright, dst: /usr/share/doc/langbox/copyright}
  - {packager: deb, src: packaging/deb/lintian-overrides, dst: /usr/share/lintian/overrides/langbox}

  - {packager: rpm, src: manual/man.gz, dst: /usr/share/man/man1/langbox.1.gz, type: doc}
  - {packager: rpm, src: manual/zsh, dst: /usr/share/zsh/site-functions/_langbox}
  - {packager: rpm, src: packaging/rpm/langbox.preset, dst: /usr/lib/systemd/system-preset/80-langbox.preset}
  - {packager: rpm, dst: /etc/langbox, type: dir}
  - {packager: rpm, dst: /usr/share/langbox, type: dir}
  - {packager: rpm, dst: /usr/share/langbox/hook, type: dir}
  - {packager: rpm, dst: /usr/share/doc/langbox, type: dir}
  # build.sh adds the manual's pages here, because the type doc does not accept a pattern.
