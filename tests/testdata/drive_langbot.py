"""Drives an unmodified LangBot's Box service, tools and MCP client against a running langbox.

Usage: drive_langbot.py ENDPOINT HOST_ROOT [MCP_SERVER_SCRIPT]
It must have a mount namespace of its own.
Only what surrounds them in a full LangBot is made up here: the application object and a query.
"""

import asyncio
import contextlib
import logging
import pathlib
import subprocess
import sys
from types import SimpleNamespace

import langbot
import yaml
from langbot.pkg.api.http.context import ExecutionContext
from langbot.pkg.box.service import BoxService
from langbot.pkg.provider.tools.loaders.mcp_stdio import BoxStdioSessionRuntime
from langbot.pkg.provider.tools.loaders.native import NativeToolLoader

CONTEXT = ExecutionContext(instance_uuid="test-instance", workspace_uuid="w", placement_generation=1)


def same(what, got, want):
    assert got == want, f"{what}: got {got!r:.500}, want {want!r:.500}"
    print("ok:", what)


def application(endpoint, host_root):
    config = yaml.safe_load((pathlib.Path(langbot.__file__).parent / "templates/config.yaml").read_text())
    config["box"]["backend"] = "nsjail"
    config["box"]["runtime"]["endpoint"] = endpoint
    config["box"]["local"].update(host_root=host_root, allowed_mount_roots=[host_root])

    async def binding(*_, **__):
        return CONTEXT

    app = SimpleNamespace(
        logger=logging.getLogger("langbot"),
        instance_config=SimpleNamespace(data=config),
        workspace_service=SimpleNamespace(instance_uuid=CONTEXT.instance_uuid, get_execution_binding=binding),
    )
    app.box_service = BoxService(app)
    return app


async def check_tools(app, route):
    tools = NativeToolLoader(app)
    await tools.initialize()
    same("the tools offered", [tool.name for tool in await tools.get_tools()], ["exec", "read", "write", "edit", "glob", "grep"])
    query = SimpleNamespace(
        query_id=1, launcher_type="group", launcher_id="张三", sender_id="1", variables={}, pipeline_config={}, _execution_context=CONTEXT
    )

    async def use(tool, **parameters):
        result = await tools.invoke_tool(tool, parameters, query)
        assert result["ok"], f"{tool} {route}: {result}"
        return result

    folder = "/workspace/" + route.replace(" ", "-")
    await use("write", path=f"{folder}/a.txt", content="你好, world\n")
    await use("edit", path=f"{folder}/a.txt", old_string="world", new_string="sandbox")
    ran = await use("exec", command="whoami; cat a.txt; echo made inside > b.txt", workdir=folder)
    same(f"write, edit and exec, {route}", ran["stdout"], "sandbox\n你好, sandbox")
    same(f"read, {route}", (await use("read", path=f"{folder}/b.txt"))["content"].strip(), "made inside")
    same(f"glob, {route}", sorted((await use("glob", pattern="*.txt", path=folder))["matches"]), [f"{folder}/a.txt", f"{folder}/b.txt"])
    found = await use("grep", pattern="made", path=folder, include="*.txt")
    same(f"grep, {route}", [match["file"] for match in found["matches"]], [f"{folder}/b.txt"])


async def check_mcp(app, script):
    async with contextlib.AsyncExitStack() as stack:
        server = SimpleNamespace(
            ap=app, server_name="files", server_uuid="files", execution_context=CONTEXT, exit_stack=stack,
            server_config={"mode": "stdio", "command": "sh", "args": ["-c", f"exec node {script} /workspace"]},
            _build_box_session_id=lambda: "mcp-shared",
        )
        await BoxStdioSessionRuntime(server).initialize()
        session = server.session
        same("MCP: list", "read_text_file" in [tool.name for tool in (await session.list_tools()).tools], True)
        for size, fits in [(500_000, True), (2_000_000, False), (10, True)]:
            text = "0123456789" * (size // 10)
            await session.call_tool("write_file", {"path": "/workspace/big.txt", "content": text})
            try:
                read = (await session.call_tool("read_text_file", {"path": "/workspace/big.txt"})).content[0].text
            except Exception as error:
                read = "exceeds the limit" in str(error) or error
            same(f"MCP: a call of {size} bytes", read, text if fits else True)


async def main(endpoint, host_root, mcp_script=None):
    app = application(endpoint, host_root)
    box = app.box_service
    await box.initialize()
    same("Box is available", box.available, True)
    try:
        await check_tools(app, "on its own disk")
        # As in the stock Compose file, where LangBot's container does not have the workspace.
        subprocess.run(["/bin/mount", "-t", "tmpfs", "none", host_root], check=True)
        await check_tools(app, "through exec")
        same("the status card", (await box.get_status(CONTEXT))["backend"]["engine"], "builtin")
        same("the sessions card", [s["session_id"] for s in await box.get_sessions(CONTEXT)], ["group_张三"])
        if mcp_script:
            await check_mcp(app, mcp_script)
    finally:
        await box.shutdown()
    print("all done")


asyncio.run(main(*sys.argv[1:]))
