# Connects the LangBot of LangBot's docker-compose.yaml to a langbox service on the host.
# Save this file beside that one, as docker-compose.override.yaml. It needs Compose 2.24.4 or later.
services:
  langbot_box: !reset null
  langbot:
    # In a container, LangBot connects to langbot_box:5410.
    extra_hosts: ['langbot_box:host-gateway']
