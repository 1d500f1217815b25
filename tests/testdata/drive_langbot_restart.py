# Follows the checks of drive_langbot.py, and keeps LangBot's whole MCP session through restarts of the daemon.
# It prints "restart" for each, and waits for a line on standard input.
# Usage: ENDPOINT HOST_ROOT MCP_SERVER_SCRIPT

from langbot.pkg.provider.tools.loaders.mcp import RuntimeMCPSession


async def call_a_tool(session):
    for _ in range(240):
        with contextlib.suppress(Exception):
            reply = await asyncio.wait_for(session.invoke_mcp_tool("read_text_file", {"path": "/tmp/pids"}), 2)
            return reply[0].text.split()
        await asyncio.sleep(0.25)
    raise TimeoutError(f"no tool call works: {session.status}, {session.error_message}")


async def main(endpoint, host_root, script):
    app = application(endpoint, host_root)
    await app.box_service.initialize()
    config = {"uuid": "files", "mode": "stdio", "command": "sh", "args": ["-c", f"echo $$ >>/tmp/pids; exec node {script} /tmp"]}
    session = RuntimeMCPSession("files", config, True, app, CONTEXT)
    try:
        await session.start()
        first = await call_a_tool(session)
        for _ in range(2):
            print("restart", flush=True)
            await asyncio.to_thread(sys.stdin.readline)
            same("the servers that were ever started", await call_a_tool(session), first)
    finally:
        await session.shutdown()
        await app.box_service.shutdown()
    print("all done")


asyncio.run(main(*sys.argv[1:]))
