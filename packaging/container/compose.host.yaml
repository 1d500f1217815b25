# Connects the LangBot of LangBot's docker-compose.yaml to a langbox service on the host.
# Save this file beside that one, as docker-compose.override.yaml. It needs Compose 2.24.4 or later.
services:
  langbot_box: !reset null
  langbot:
    # In a container, LangBot connects to langbot_box:5410.
    extra_hosts: ['langbot_box:host-gateway']
    # The hook gives each chat its own workspace. LangBot delivers files only if it sees the workspaces itself.
    environment:
      PYTHONPATH: /opt/langbox
    volumes:
      - /usr/share/langbox/hook:/opt/langbox:ro
      - ${LANGBOT_BOX_ROOT:-${PWD}/data/box}:${LANGBOT_BOX_ROOT:-${PWD}/data/box}:rslave # for disk images
