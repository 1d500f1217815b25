# The operator's file of langbox. No client can raise the limits that it sets.
# Every key is optional. A line with no space after the "#" shows a setting with
# its default: remove the "#" to change it. After a change, run:
#
#   sudo langbox reload
#
# The manual is in /usr/share/doc/langbox.

# The user that runs the sandboxes of a TCP client: a name, a number or 'uid:gid'.
# The sandboxes of a unix socket client always run as that client's user.
#user: ''

# If this list is not empty, clients can mount only directories below these paths.
#mount_roots: []

# Whether clients may choose the backend `host`, which isolates nothing.
#allow_host: true

# By default, a session on this machine is refused if its memory and PIDs cannot be limited.
# false allows such a session. true also requires a CPU limit, and refuses E2B.
#require_limits: null

# What the journal keeps of a command: digest (its first word, size and SHA-256),
# full (also its first 4096 bytes, with any secret in them), or off (no record).
#audit: digest

# The shell that runs commands. Models write bash. A sandbox that lacks this
# program uses sh, which is also the default without this line.
shell: bash

#chats:
  # false gives all chats one workspace.
  #private: true
  # Whether a chat's file tools may change skills that the chat did not register.
  #edit_any_skill: false
  # How long a session lives after its last use, and how long if a background job is working.
  #idle_sec: 300
  #job_sec: 14400

# Rules for single MCP servers, by the name that `langbox ps` shows. An entry looks like this:
#   - {name: mcp-server-fetch, stop_when_idle: true, network: {allow: ['*:443'], deny: [], host_ports: []}}
#servers: []

# Control by WebSocket, for langbox-tcp.socket.
#tcp:
  # A file with LangBot's LANGBOT_BOX_CONTROL_TOKEN, of at least 32 characters.
  #token_file: ''
  # PEM files. If they are set, the port accepts only TLS.
  #tls_cert_file: ''
  #tls_key_file: ''

#max:
  # Limits for each user, counted over all the user's LangBots.
  #sessions: 5000
  #processes: 1024
  # Sandboxes that are started before a session asks for one, for all users together. 0 turns them off.
  #spares: 4
  # Limits for each session. memory_mb also applies to each managed process.
  #cpus: 1024
  #memory_mb: 16777216
  #pids_limit: 1048576
  #timeout_sec: 86400

# Limits for all sandboxes together. A size or count of 0 is chosen to fit this machine.
#ceiling:
  #memory_mb: 0
  #pids: 0
  # Other programs have a weight of 100.
  #cpu_weight: 50
  #io_weight: 50
  # What sandboxes must leave free, whoever uses the rest.
  #free_memory_mb: 0
  # This also covers what sandboxes write to workspaces and skills.
  #free_disk_mb: 0
  # How long new work waits for memory or PIDs before it is refused.
  #wait_sec: 5

#jail:
  # builtin or nsjail. The default is builtin, which starts a jail faster.
  #engine: ''
  # Host paths that every jail sees, such as /opt/node.
  #read_only_paths: []

#containerd:
  # The default is containerd's standard socket, or the socket of Docker's containerd.
  #address: ''
  # A replacement for runc, such as crun.
  #runtime: ''
  #snapshotter: overlayfs
  # Where mirrors and certificates of registries are set.
  #hosts_dirs: [/etc/containerd/certs.d, /etc/docker/certs.d]
  #docker_daemon_json: /etc/docker/daemon.json
  # Images that Docker holds are copied, and not pulled. '' turns that off.
  #docker_socket: /run/docker.sock

# Run every session as a pod, and none on this machine.
#kubernetes:
  #enabled: false
  # An image that has this version of langbox as /usr/bin/langbox.
  #agent_image: ''
  # The default is the service account of the daemon's own pod, and its namespace.
  #kubeconfig: ''
  #namespace: ''
  #runtime_class: ''
  # For example [pool=sandboxes], and ['pool=sandboxes:NoSchedule'].
  #node_selector: []
  #tolerations: []
  #pull_secrets: []
  # The node evicts a pod that has written more than this.
  #disk_mb: 4096
  #start_timeout_sec: 240
  # Accepts pods that can reach their own node.
  #allow_node_access: false

# What a sandbox with `network: on` can reach. This machine, its containers and your LAN are blocked.
#network:
  # true opens your LAN and all private networks.
  #allow_private: false
  # filtered, off, or host (the machine's own network, with no rules).
  #mode: filtered
  # Names, addresses and ranges. Everything that is not listed is blocked, and '*' is the internet.
  # To open one private address or container as well: ['*', '192.168.1.20:5432']
  #allow: ['*']
  #deny: []
  # Ports of this machine. Sandboxes reach them at 127.0.0.1 and at host.langbox.internal.
  #host_ports: []
  # An HTTP or SOCKS5 proxy. If the URL has a password, other users must not be able to read this file.
  #proxy: ''
  #max_connections: 256

# Keys that sandboxes can use over HTTPS, but cannot read. An entry looks like this:
#   - {env: GITHUB_TOKEN, file: /etc/langbox/secrets/github, hosts: [api.github.com]}
# If the API takes its key in an unusual header, name that header in the entry: headers: [X-Token]
# For a key in the URL, add query: [key] for ?key=KEY, or path_prefix: /bot for /botKEY/.
# To keep a secret from chats, name the MCP servers that get it: servers: [mcp-server-git]
#secrets: []

#packages:
  # The size of the cache for npm, pip and uv. 0 turns it off.
  #cache_mb: 2048
  # The URLs of an npm registry and a Python index. Empty means what this machine's own npm and pip use.
  #npm: ''
  #pypi: ''
  # An index is not used if its path looks like a token. Set this if every sandbox may read both URLs.
  #public_paths: false
  # Lets sessions with the network off install through the cache. A package's name can carry data out.
  #offline: false

#storage:
  # If the file system has no project quotas, store each workspace that has a quota in a disk image.
  #images: false
  #max_image_mb: 65536
  # The size limit for a session's /tmp and writable root. 0 means no limit.
  #scratch_mb: 4096
  # The size limit for each tenant's skills, in managed mode.
  #skills_mb: 256

#e2b:
  #allow: true
  # If this list is not empty, clients can use only these E2B addresses.
  #addresses: []
  # CubeSandbox gives its sandboxes no envd access token. Accept that only on a network that you trust.
  #allow_no_token: false
