"""Runs boxcheck against the service langbot_box. The server that boxcheck starts itself is only a sleep."""

import os
import runpy
import socket
import sys

sys.path.insert(0, "/share/boxcheck")
import wire

wire.TOKEN = os.environ["LANGBOT_BOX_CONTROL_TOKEN"]
connect = socket.create_connection
socket.create_connection = lambda _, timeout: connect(("langbot_box", 5410), timeout)
sys.argv[1:] = ["--only", "^(exec|process|skills)/", "--", "sh", "-c", "exec sleep infinity"]
runpy.run_path("/share/boxcheck/boxcheck")
