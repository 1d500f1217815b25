# The operator's file of langbox: a ceiling that no client can raise.
# Every key is optional. Each is shown with its default, and a line that begins
# with "#" and no space is a setting. After a change:
#
#   langbox doctor && systemctl restart langbox
#
# The manual is in /usr/share/doc/langbox.

# Who the sandboxes of a client over TCP act as: a name, a number or 'uid:gid'.
# A client of the unix socket always acts as itself.
#user: ''

# If any are named, only folders under these can be mounted.
#mount_roots: []

# Whether clients may choose the backend `host`, which isolates nothing.
#allow_host: true

# Refuse a backend that cannot enforce all of the memory, PID and CPU limits.
#require_limits: false

# What the journal keeps of a command: digest (its first word, size and SHA-256),
# full (also its first 4096 bytes, with any secret in them), or off (no record).
#audit: digest

# Control by WebSocket, for langbox-tcp.socket.
#tcp:
  # At least 32 characters, which LangBot has as LANGBOT_BOX_CONTROL_TOKEN.
  #token_file: ''
  # Both in PEM. With them, the port speaks only TLS.
  #tls_cert_file: ''
  #tls_key_file: ''

#max:
  # Of each user, over all its LangBots.
  #sessions: 5000
  #processes: 1024
  # Of each session; memory_mb also of each managed process.
  #cpus: 1024
  #memory_mb: 16777216
  #pids_limit: 1048576
  #timeout_sec: 86400

#jail:
  # builtin or nsjail. By default nsjail, if it works.
  #engine: ''
  # Host paths that every jail sees, such as /opt/node.
  #read_only_paths: []

#containerd:
  # By default its own socket, or that of Docker's containerd.
  #address: ''
  # A replacement for runc, such as crun.
  #runtime: ''
  #snapshotter: overlayfs
  # Where mirrors and certificates of registries are set.
  #hosts_dirs: [/etc/containerd/certs.d, /etc/docker/certs.d]
  #docker_daemon_json: /etc/docker/daemon.json

# What a sandbox with `network: on` reaches.
#network:
  # filtered, host (the machine's own network) or off.
  #mode: filtered
  # Names, addresses and ranges. If any is allowed, all else is denied.
  #allow: []
  #deny: []
  #allow_private: true
  # Ports of this machine, which sandboxes reach as host.langbox.internal.
  #host_ports: []
  # An HTTP or SOCKS5 proxy. All users can read this file, and so a password in it.
  #proxy: ''
  #max_connections: 256

#storage:
  # Where the file system has no project quotas, keep a workspace with a quota in an image.
  #images: false
  #max_image_mb: 65536
  # The bound on a session's /tmp and HOME. 0 lifts it.
  #scratch_mb: 4096
  # Of each tenant's skills, in managed mode.
  #skills_mb: 256

#e2b:
  #allow: true
  # The only addresses that a config or a session may name. With none, any.
  #addresses: []
