#!/bin/bash
# langbot.sh KIT
# Copies the LangBot of LANGBOX_TEST_LANGBOT, and its Python, into the VM's kit. langbot.yaml runs them in the container.
set -euo pipefail
python=${LANGBOX_TEST_PYTHON:-$LANGBOX_TEST_LANGBOT/.venv/bin/python}
mapfile -t dirs < <({ echo "$LANGBOX_TEST_LANGBOT"; "$python" -c 'import sys; print(sys.prefix, sys.base_prefix, sep="\n")'; } | sort -u)
[[ " ${dirs[*]} " != *" /usr "* ]] || { echo "LangBot needs a Python outside /usr, such as uv's or conda's" >&2; exit 1; }
mkdir "$1/langbot"
tar -C / -c "${dirs[@]#/}" | tar -C "$1/langbot" -x
cat >"$1/langbot.yaml" <<-END
	services:
	  langbot:
	    entrypoint: [$python, $LANGBOX_TEST_LANGBOT/main.py]
	    working_dir: /app
	    environment:
	      BOX__BACKEND: nsjail # The VM has no sandbox image for containerd.
	      LANGBOT_DATA_ROOT: /app/data
	      LITELLM_LOCAL_MODEL_COST_MAP: 'True'
	      PLUGIN__ENABLE: 'false'
	      PYTHONUNBUFFERED: '1'
	      SPACE__DISABLE_MODELS_SERVICE: 'true'
	      SPACE__DISABLE_TELEMETRY: 'true'
	    volumes:
	$(for dir in "${dirs[@]}"; do echo "      - /share/langbot$dir:$dir"; done)
END
