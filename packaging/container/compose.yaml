# Replaces the langbot_box service of LangBot's docker-compose.yaml.
# Build the image with the Containerfile beside this one, and then, in LangBot's docker folder:
#
#   export LANGBOT_BOX_CONTROL_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker-compose.yaml -f /path/to/this/compose.yaml --profile box up -d
#
# !override needs Compose 2.24.4 or later.
services:
  langbot_box:
    image: langbox
    pull_policy: never
    command: [serve, --host, 0.0.0.0]
    # For namespaces and mounts, and a writable /sys/fs/cgroup, without which no limit holds.
    # This is root on the host for the daemon, as Docker's socket is for the original. Sandboxes get none of it.
    privileged: true
    # The daemon divides the container's cgroup, so it must be alone there at its start: no init, no health check.
    cgroup: private
    init: false
    environment: !override
      LANGBOT_BOX_CONTROL_TOKEN: ${LANGBOT_BOX_CONTROL_TOKEN:?set it to the output of openssl rand -hex 32}
    volumes: !override
      - ${LANGBOT_BOX_ROOT:-${PWD}/data/box}:${LANGBOT_BOX_ROOT:-${PWD}/data/box}
      - langbox_state:/var/lib/langbox

volumes:
  langbox_state:
