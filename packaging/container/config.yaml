# The operator's file of the container image. docs/configuration.md lists every key.

# Models write commands for bash.
shell: bash

# The backend `host` would give commands the daemon's privileges.
allow_host: false

jail:
  # These files name the mirrors that the image was built with.
  read_only_paths: [/etc/pip.conf, /etc/uv/uv.toml]
