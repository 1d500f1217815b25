# Runs langbox as the langbot_box service of LangBot's docker-compose.yaml.
# Save this file beside that one, as docker-compose.override.yaml. It needs Compose 2.24.4 or later.
services:
  langbot:
    # The hook gives each chat its own workspace. LangBot delivers files only if it sees the workspaces itself.
    environment:
      PYTHONPATH: /opt/langbox
    volumes:
      - langbox_hook:/opt/langbox:ro
      - ${LANGBOT_BOX_ROOT:-${PWD}/data/box}:${LANGBOT_BOX_ROOT:-${PWD}/data/box}
    depends_on: [langbot_box]

  langbot_box:
    image: langbox
    pull_policy: never
    command: [serve, --host, 0.0.0.0]
    profiles: !reset []
    restart: unless-stopped
    init: true
    stop_grace_period: 21m # Running commands may take ten minutes, and so may the last sync of remote sandboxes.
    environment:
      LANGBOT_BOX_CONTROL_TOKEN: ${LANGBOT_BOX_CONTROL_TOKEN:?add it to the file .env, with the output of openssl rand -hex 32}
    # This list replaces LangBot's, which has Docker's socket.
    volumes: !override
      - ${LANGBOT_BOX_ROOT:-${PWD}/data/box}:${LANGBOT_BOX_ROOT:-${PWD}/data/box}
      - langbox_hook:/hook
      - langbox_state:/var/lib/langbox
      # - ./langbox.yaml:/etc/langbox/config.yaml:ro

    # The rest is for the daemon. Sandboxes get none of these privileges.
    cgroup: private
    cap_add: [SYS_ADMIN] # to mount, and to make the container's cgroups writable
    security_opt:
      - apparmor=unconfined # Docker's profile forbids mount
      - seccomp=unconfined # Docker's filter forbids pivot_root
      - systempaths=unconfined # a sandbox can mount its /proc only if nothing covers a part of the container's
    device_cgroup_rules: ['c 10:237 rwm', 'b 7:* rwm'] # loop devices, for /tmp on disk

volumes:
  langbox_hook:
  langbox_state:
