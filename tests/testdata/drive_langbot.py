"""Drives an unmodified LangBot's Box service, tools, skills and MCP client against a running langbox.

Usage: drive_langbot.py ENDPOINT HOST_ROOT [MCP_SERVER_SCRIPT]
It must have a mount namespace of its own.
Only what surrounds them in a full LangBot is made up here: the application object and a query.
"""

import asyncio
import contextlib
import io
import logging
import os
import pathlib
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import langbot
import yaml

# The skill service imports this for a type's name alone, and it would load every platform's and model's SDK.
sys.modules["langbot.pkg.core.app"] = SimpleNamespace(Application=SimpleNamespace)

from langbot.pkg.api.http.context import ExecutionContext
from langbot.pkg.api.http.service.skill import SkillService
from langbot.pkg.box.service import BoxService
from langbot.pkg.provider.tools.loaders.mcp_stdio import BoxStdioSessionRuntime
from langbot.pkg.provider.tools.loaders.native import NativeToolLoader
from langbot.pkg.provider.tools.loaders.skill_authoring import SkillToolLoader
from langbot.pkg.skill.manager import SkillManager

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
    app.skill_mgr = SkillManager(app)
    app.skill_service = SkillService(app)
    return app


def new_query():
    return SimpleNamespace(
        query_id=1, launcher_type="group", launcher_id="张三", sender_id="1", variables={}, pipeline_config={}, _execution_context=CONTEXT,
        instance_uuid=CONTEXT.instance_uuid, workspace_uuid=CONTEXT.workspace_uuid, placement_generation=CONTEXT.placement_generation,
    )


async def check_tools(app, route):
    tools = NativeToolLoader(app)
    await tools.initialize()
    same("the tools offered", [tool.name for tool in await tools.get_tools()], ["exec", "read", "write", "edit", "glob", "grep"])
    query = new_query()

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


async def check_skills(app):
    tools, authoring, service, query = NativeToolLoader(app), SkillToolLoader(app), app.skill_service, new_query()

    async def use(tool, **parameters):
        result = await tools.invoke_tool(tool, parameters, query)
        assert result["ok"], f"{tool}: {result}"
        return result

    await use("write", path="/workspace/drafts/greet/SKILL.md", content="---\nname: greet\ndescription: 问好\nlicense: MIT\n---\nRun go.sh\n")
    await use("write", path="/workspace/drafts/greet/go.sh", content="#!/bin/sh\necho hello\n")
    registered = await authoring.invoke_tool("register_skill", {"path": "/workspace/drafts"}, query)
    same("register_skill", (registered["skill_name"], registered["skill"]["description"]), ("greet", "问好"))
    same("activate", "Run go.sh" in (await authoring.invoke_tool("activate", {"skill_name": "greet"}, query))["content"], True)
    mount = "/workspace/.skills/greet"
    same("exec in a skill added in mid-session", (await use("exec", command="./go.sh", workdir=mount))["stdout"], "hello")
    await use("write", path=f"{mount}/lib/a.txt", content="one")
    await use("edit", path=f"{mount}/lib/a.txt", old_string="one", new_string="two")
    same("write and edit in a skill", (await use("exec", command="cat lib/a.txt; echo three > lib/b.txt", workdir=mount))["stdout"], "two")
    same("read in a skill", (await use("read", path=f"{mount}/lib/b.txt"))["content"].strip(), "three")
    same("read of a skill's folder", (await use("read", path=f"{mount}/lib"))["content"].split(), ["a.txt", "b.txt"])

    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_BZIP2) as archive:
        for name in ("pdf", "表格"):
            archive.writestr(f"{name}/SKILL.md", f"---\nname: {name}\n---\n")
            archive.writestr(f"{name}/data.bin", os.urandom(50_000))
    upload = {"file_bytes": packed.getvalue(), "filename": "my tools.zip"}
    offered = [skill["source_path"] for skill in await service.preview_install_from_zip_upload(CONTEXT, **upload)]
    same("the preview of a zip", offered, ["pdf", "表格"])
    await service.install_from_zip_upload(CONTEXT, source_paths=offered, **upload)
    await authoring.invoke_tool("activate", {"skill_name": "表格"}, query)
    same("exec in an uploaded skill", (await use("exec", command="wc -c < data.bin", workdir="/workspace/.skills/表格"))["stdout"], "50000")
    changed = await service.update_skill(CONTEXT, "pdf", {**await service.get_skill(CONTEXT, "pdf"), "description": "no"})
    same("update from the skills page", changed["description"], "no")
    await service.delete_skill(CONTEXT, "greet")
    same("the skills page", sorted(skill["name"] for skill in await service.list_skills(CONTEXT)), ["pdf", "表格"])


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
        await check_skills(app)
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
