"""A stdio MCP server with one tool, which is named by the first argument.

The tool returns an id that is new at each start of the server, and the text of the file that the caller names.
"""

import json
import sys
import uuid

run = uuid.uuid4().hex
for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request:
        continue
    result = {}
    if request["method"] == "initialize":
        result = {"protocolVersion": request["params"]["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": {"name": "test", "version": "1"}}
    elif request["method"] == "tools/list":
        result = {"tools": [{"name": sys.argv[1], "description": "Reads a file.", "inputSchema": {"type": "object", "properties": {"path": {"type": "string"}}}}]}
    elif request["method"] == "tools/call":
        with open(request["params"]["arguments"]["path"]) as file:
            result = {"content": [{"type": "text", "text": f"run={run} {file.read()}"}]}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
