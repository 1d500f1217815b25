"""langbox's hook, which gives each of LangBot's chats its own workspace.

LangBot's file tools go straight to its own disk, so the daemon cannot keep chats apart alone. Python loads this file
from PYTHONPATH, or through the langbox.pth of `langbox langbot install`. It wraps methods of LangBot in memory.
If one of them is missing, LangBot runs as before, and the daemon learns why.
"""

import asyncio
import collections
import contextlib
import contextvars
import functools
import glob
import hashlib
import inspect
import os
import pkgutil
import shutil
import sys
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

Method = Callable[..., Any]

SERVICE_MODULE = "langbot.pkg.box.service"
SERVICE = SERVICE_MODULE + ":BoxService."
LOADERS = "langbot.pkg.provider.tools.loaders."
FILE_TOOLS = LOADERS + "native:NativeToolLoader."
SERVER = LOADERS + "mcp_stdio:BoxStdioSessionRuntime."
SKILLS = "/workspace/.skills/"

EXEC_NOTE = (
    " If /shared exists, /workspace and HOME are private to this chat, and /shared has the files of all chats,"
    " which MCP tools see as their /workspace. Only this tool can reach /shared."
)


class Chat(NamedTuple):
    """The chat that a call of LangBot works for."""

    name: str  # for the daemon: chats/<hash of the session id>, or messages/<UUID of the query>
    directory: str
    private: bool  # false if the chat uses the tenant directory


current: contextvars.ContextVar[Chat | None] = contextvars.ContextVar("langbox_chat", default=None)
calls: collections.Counter[Chat] = collections.Counter()  # those in progress
messages: dict[str, tuple[Any, Chat]] = {}  # by the UUID of each open query: its BoxService and one-message chat


async def private_chats(box: Any) -> Any:
    """Return the operator's choice. Return None for a runtime that is not langbox, for Cloud and for network mode."""
    return (await box.client.get_backend_info()).get("private_chats")


def find_chat(box: Any, query: Any, private: bool) -> Chat:
    session_id = box.resolve_box_session_id(query).strip()
    kind, key = "chats", hashlib.sha256(session_id.encode()).hexdigest()
    # A query's number starts again with LangBot, so an id that depends on it cannot name a directory.
    if box.resolve_box_session_id(query.model_copy(update={"query_id": query.query_id + 1})).strip() != session_id:
        kind, key = "messages", box._attachment_query_key(query)

    tenant = box._tenant_workspace(box._query_execution_context(query)) or ""
    directory = tenant and os.path.join(box.default_workspace, kind, os.path.basename(tenant), key)
    return Chat(f"{kind}/{key}", directory, private and bool(tenant) and session_id != "global")


async def work_for_chat(box: Any, query: Any, call: Callable[[], Awaitable[Any]]) -> Any:
    """Make LangBot use the workspace of the query's chat during a call."""
    if (private := await private_chats(box)) is None:
        return await call()
    chat = find_chat(box, query, private)
    if chat.private and chat.name.startswith("messages/"):
        messages[query.query_uuid] = box, chat
    # Without the directory, LangBot would start a sandbox for each message, to look for attachments.
    if chat.private and os.path.isdir(box.default_workspace):
        with contextlib.suppress(OSError):  # It exists, or the tool reports the failure.
            os.makedirs(chat.directory + "/workspace")

    token = current.set(chat)
    calls[chat] += 1
    try:
        return await call()
    finally:
        current.reset(token)
        calls[chat] -= 1
        if not calls[chat]:
            del calls[chat]
            remove_if_unused(chat.directory)


def remove_if_unused(directory: str) -> None:
    """Remove an empty chat that no sandbox has had. The daemon removes the other empty chats."""
    with contextlib.suppress(OSError):
        if os.listdir(directory) == ["workspace"]:
            os.rmdir(directory + "/workspace")
            os.rmdir(directory)


def tenant_workspace(original: Method, box: Any, context: Any) -> Any:
    chat = current.get()
    return chat.directory + "/workspace" if chat and chat.private else original(box, context)


async def invoke_tool(original: Method, loader: Any, name: str, parameters: Any, query: Any) -> Any:
    return await work_for_chat(loader.ap.box_service, query, lambda: original(loader, name, parameters, query))


async def move_attachments(original: Method, box: Any, query: Any) -> Any:
    return await work_for_chat(box, query, lambda: original(box, query))


async def clear_outbox(original: Method, box: Any, query: Any, host_dir: str | None) -> None:
    """Remove the empty directory that LangBot leaves for each message."""
    await original(box, query, host_dir)
    if host_dir and (chat := current.get()) and chat.private:
        with contextlib.suppress(OSError):
            os.rmdir(host_dir)
            os.rmdir(os.path.dirname(host_dir))


async def call_runtime(original: Method, client: Any, action: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    """Tell the daemon which chat asks for a skill. The skills page has no chat."""
    if (chat := current.get()) and "skill" in action.value:
        data = {**data, "chat": chat.name}
    return await original(client, action, data, *args, **kwargs)


async def end_message(original: Method, pool: Any, query: Any) -> Any:
    removed = await original(pool, query)
    if ended := messages.pop(query.query_uuid, None):
        box, chat = ended
        with contextlib.suppress(Exception):  # The message may have no session.
            context = box._action_context(box._query_execution_context(query))
            await box.client.delete_session(box.resolve_box_session_id(query).strip(), action_context=context)
        with contextlib.suppress(Exception):  # The daemon removes what stays, a day later.
            await asyncio.to_thread(shutil.rmtree, chat.directory)
    return removed


def purge_attachments(root: str) -> None:
    """Remove the attachments of LangBot's last run from the chats, as LangBot does in the tenant directory."""
    purge = pkgutil.resolve_name("langbot.pkg.box.secure_fs:purge_subdirectory")  # It follows no link.
    for workspace in glob.glob(glob.escape(root) + "/chats/*/*/workspace"):
        with contextlib.suppress(OSError):
            purge(workspace, "inbox")
            purge(workspace, "outbox")
        remove_if_unused(os.path.dirname(workspace))


async def describe_tools(original: Method, loader: Any, *args: Any, **kwargs: Any) -> Any:
    tools = await original(loader, *args, **kwargs)
    with contextlib.suppress(Exception):  # The connection may have broken since LangBot asked.
        if tools and await private_chats(loader.ap.box_service):
            tools = [tool.model_copy() for tool in tools]  # LangBot keeps its own.
            next(tool for tool in tools if tool.name == "exec").description += EXEC_NOTE
    return tools


async def stage_project(original: Method, server: Any, host_path: str) -> Any:
    """Copy a local MCP project to where LangBot 4.10 does. In 4.11's place, every chat could read its keys."""
    if await private_chats(server.ap.box_service) is not None:
        root = server.ap.box_service.default_workspace
        paths = os.path.realpath(root), os.path.realpath(host_path)
        if os.path.commonpath(paths) in paths:
            raise ValueError(
                f"[langbox] {host_path} holds files of chats, so it cannot be a server's project. "
                "Move the program to a directory of its own, and name shared data as /workspace/NAME."
            )
        server._shared_workspace_host_path = lambda: root
    return await original(server, host_path)


async def forget_trial(original: Method, server: Any) -> None:
    """Remove the files of a server that was tested and not saved. No other start will have its id."""
    await original(server)
    with contextlib.suppress(Exception):  # `langbox rm` removes what stays.
        if server.owner.is_transient:
            key = hashlib.sha256(server.process_id.encode()).hexdigest()
            for directory in glob.glob(f"{glob.escape(server.ap.box_service.default_workspace)}/servers/*/{key}"):
                await asyncio.to_thread(shutil.rmtree, directory)


def has_entry(directory: str, name: str) -> bool:
    """Follow no link, because a chat's link must reveal nothing."""
    for part in name.split("/"):
        directory = os.path.join(directory, part)
        if os.path.islink(directory):
            return True
    return os.path.lexists(directory)


async def look_at_skills(original: Method, loader: Any, name: str, parameters: Any, query: Any) -> Any:
    """Look in the sandbox for what LangBot cannot see of a skill: a command's changes, or any file over WebSocket."""
    chat, path = current.get(), os.path.normpath(str(parameters.get("path")))
    if not chat or name not in ("read", "glob", "grep") or not path.startswith(SKILLS):
        return await original(loader, name, parameters, query)

    skill, _, file = path.removeprefix(SKILLS).partition("/")
    if not has_entry(chat.directory, f"skills/{skill}/files/{file}"):
        with contextlib.suppress(ValueError):
            if (result := await original(loader, name, parameters, query))["ok"]:
                return result

    if name == "read":
        return await loader._read_workspace_via_box(path, parameters, query)
    if name == "glob":
        return await loader._glob_workspace_via_box(path, parameters["pattern"], query)
    return await loader._grep_workspace_via_box(path, parameters["pattern"], parameters.get("include"), query)


def grep_in_sandbox(original: Method, loader: Any, path: str, pattern: str, include: str | None, query: Any) -> Any:
    """Avoid None, which LangBot writes into its Python script as null."""
    return original(loader, path, pattern, include or "*", query)


async def name_outbox(original: Method, runner: Any, query: Any, user_message: Any) -> None:
    """Name the outbox that LangBot collects. Its note about attachments names another."""
    await original(runner, query, user_message)
    if query.variables.get("_sandbox_inbound_attachments"):
        note, key = user_message.content[-1], runner.ap.box_service._attachment_query_key(query)
        note.text = note.text.replace(f"/outbox/{query.query_id}/", f"/outbox/{key}/")


async def reload_skills(original: Method, manager: Any, context: Any = None) -> None:
    """End LangBot's reconnect loop, which calls this with no context, and takes the error for a failed attempt."""
    await (manager.initialize() if context is None else original(manager, context))


# Each of these is left out if LangBot lacks the method.
REPAIRS: dict[str, Method] = {
    FILE_TOOLS + "invoke_tool": look_at_skills,
    FILE_TOOLS + "_grep_workspace_via_box": grep_in_sandbox,
    SERVER + "_stage_host_path_to_shared_workspace": stage_project,
    SERVER + "cleanup_session": forget_trial,
    "langbot.pkg.provider.runners.localagent:LocalAgentRunner._inject_inbound_attachments": name_outbox,
    "langbot.pkg.skill.manager:SkillManager.reload_skills": reload_skills,
}

# These are applied all together, or not at all.
PRIVACY: dict[str, Method] = {
    SERVICE + "_tenant_workspace": tenant_workspace,
    SERVICE + "materialize_inbound_attachments": move_attachments,
    SERVICE + "collect_outbound_attachments": move_attachments,
    SERVICE + "_clear_outbox": clear_outbox,
    FILE_TOOLS + "invoke_tool": invoke_tool,
    FILE_TOOLS + "get_tools": describe_tools,
    LOADERS + "skill_authoring:SkillToolLoader.invoke_tool": invoke_tool,
    "langbot.pkg.pipeline.pool:QueryPool.remove_query": end_message,
    "langbot_plugin.box.client:ActionRPCBoxClient._call": call_runtime,
}
CALLED = ("resolve_box_session_id", "_query_execution_context", "_action_context", "_attachment_query_key")


def fits(target: str, wrapper: Method | None = None) -> bool:
    """Report whether LangBot has the method, with the parameters that the wrapper passes on."""
    try:
        theirs = list(inspect.signature(pkgutil.resolve_name(target)).parameters)[1:]
    except Exception:  # noqa: BLE001 (an import can raise anything)
        return False
    if wrapper is None:
        return True
    ours = inspect.getfullargspec(wrapper)
    return ours.args[2:] == (theirs[: len(ours.args) - 2] if ours.varargs else theirs)


def wrap(target: str, wrapper: Method) -> None:
    owner, _, name = target.rpartition(".")
    original = pkgutil.resolve_name(target)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(pkgutil.resolve_name(owner), name, method)


def wrap_all() -> str:
    """Return the first method that keeps chats from being private, or an empty string."""
    for target, wrapper in REPAIRS.items():
        if fits(target, wrapper):
            wrap(target, wrapper)
    for target in (*(SERVICE + name for name in CALLED), *PRIVACY):
        if not fits(target, PRIVACY.get(target)):
            return target.partition(":")[2]
    for target, wrapper in PRIVACY.items():
        wrap(target, wrapper)
    return ""


async def initialize(original: Method, box: Any) -> None:
    """Wrap the rest. By now LangBot has finished its imports, which are circular."""
    if missing := wrap_all():
        box.ap.logger.warning(f"langbox's hook does not fit this LangBot's {missing}, so all chats share their files.")
    with contextlib.suppress(AttributeError):  # The daemon then reports that there is no hook.
        box._runtime_connector._filtered_box_config["langbox_hook"] = missing
    with contextlib.suppress(Exception):  # LangBot would wait for ever on a FIFO in a chat's outbox.
        pkgutil.resolve_name("langbot.pkg.box.secure_fs")._FILE_READ_FLAGS |= os.O_NONBLOCK
    with contextlib.suppress(Exception):  # LangBot may have no workspace.
        await asyncio.to_thread(purge_attachments, box.default_workspace)
    await original(box)


class ServiceFinder:
    """Acts at the first import after that of LangBot's Box service. It acts once, even if the hook is loaded twice."""

    def find_spec(self, *_: object) -> None:
        method = getattr(getattr(sys.modules.get(SERVICE_MODULE), "BoxService", None), "initialize", None)
        if method and not hasattr(method, "__wrapped__") and fits(SERVICE + "initialize", initialize):
            wrap(SERVICE + "initialize", initialize)


sys.meta_path = [ServiceFinder(), *sys.meta_path]  # An import may be iterating over the old list.
