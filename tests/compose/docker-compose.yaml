# The parts of LangBot's Compose file that matter to langbox. The health check has longer timeouts, for emulation.
services:
  langbot_box:
    image: rockchin/langbot:latest
    container_name: langbot_box
    profiles: [box, all]
    command: [uv, run, box]
    restart: on-failure
    environment:
      - LANGBOT_BOX_CONTROL_TOKEN=${LANGBOT_BOX_CONTROL_TOKEN:-}
    volumes:
      - ${LANGBOT_BOX_ROOT:-${PWD}/data/box}:${LANGBOT_BOX_ROOT:-${PWD}/data/box}
      - /var/run/docker.sock:/var/run/docker.sock
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; [urlopen('http://127.0.0.1:5410/' + path) for path in ('healthz', 'readyz')]"]
      interval: 30s
      timeout: 2m
    networks: [langbot_network]
  langbot:
    image: rockchin/langbot:latest
    container_name: langbot
    environment:
      - LANGBOT_BOX_CONTROL_TOKEN=${LANGBOT_BOX_CONTROL_TOKEN:-}
      - BOX__LOCAL__HOST_ROOT=${LANGBOT_BOX_ROOT:-${PWD}/data/box}
      - BOX__LOCAL__ALLOWED_MOUNT_ROOTS=${LANGBOT_BOX_ROOT:-${PWD}/data/box}
    volumes:
      - ./data:/app/data
    ports: ['5300:5300']
    networks: [langbot_network]
networks:
  langbot_network:
