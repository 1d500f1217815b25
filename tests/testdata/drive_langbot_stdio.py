# Follows the checks of drive_langbot.py, and runs them with LangBot starting its own child.
# Usage: [MCP_SERVER_SCRIPT]

from langbot.pkg.utils import platform


async def main(mcp_script=None):
    platform.get_platform = lambda: "linux"  # in a container, LangBot would not use stdio
    app = application("", "./data/box")
    box = app.box_service
    await box.initialize()
    same("Box is available", box.available, True)
    try:
        await check_tools(app, "by stdio")
        await check_skills(app)
        before = await box.get_sessions(CONTEXT)
        await box._runtime_connector.reconnect()
        same("the sessions after a reconnection", await box.get_sessions(CONTEXT), before)
        same("the sessions card", [s["session_id"] for s in before], ["group_张三"])
        if mcp_script:
            await check_mcp(app, mcp_script)
    finally:
        await box.shutdown()
    print("all done")


asyncio.run(main(*sys.argv[1:]))
