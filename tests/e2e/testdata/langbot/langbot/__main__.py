"""Stands in for LangBot: it starts its Box runtime as LangBot does, and runs until its input ends."""

import os
import subprocess
import sys
from importlib.metadata import version


def main():
    env = dict(os.environ, LANGBOT_BOX_TRUSTED_INSTANCE_UUID="stand-in", LANGBOX_LOG_LEVEL="error")
    args = [sys.executable, "-m", "langbot_plugin.cli.__init__", "box", "-s", "--ws-control-port", "0"]
    with subprocess.Popen(args, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as runtime:
        print('{"seq_id": 1, "action": "box_get_backend_info", "data": {}}', file=runtime.stdin, flush=True)
        print(version("langbot"), runtime.stdout.readline().strip(), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
