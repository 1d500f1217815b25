# Replaces the langbot_box service of LangBot's docker-compose.yaml.
# Build the image with the Containerfile beside this one, and then, in LangBot's docker directory:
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
    # The daemon needs namespaces and mounts, and a writable /sys/fs/cgroup to enforce limits.
    # This gives the daemon root on the host, as Docker's socket does for the original. Sandboxes get no privileges.
    privileged: true
    # The daemon divides the container's cgroup, so it must be alone there at its start: no init, no health check.
    cgroup: private
    init: false
    environment: !override
      LANGBOT_BOX_CONTROL_TOKEN: ${LANGBOT_BOX_CONTROL_TOKEN:?set it to the output of openssl rand -hex 32}
    volumes: !override
      - ${LANGBOT_BOX_ROOT:-${PWD}/data/box}:${LANGBOT_BOX_ROOT:-${PWD}/data/box}
      - langbox_state:/var/lib/langbox
      # The image's operator file sets `allow_private: false`. To change it, mount a copy of packaging/config.yaml:
      # - ./langbox.yaml:/etc/langbox/config.yaml:ro

volumes:
  langbox_state:
