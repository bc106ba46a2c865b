"""Runs `drafthead serve`."""

from __future__ import annotations

import logging
import os
import re
import signal
import socket
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from drafthead.cli.options import add_engine_options, announce_loading, load_engine_core
from drafthead.heads.names import AUTO, LOOKUP, NONE
from drafthead.utils.console import note
from drafthead.utils.errors import DraftheadError

if TYPE_CHECKING:
    from drafthead.heads.checkpoint import StoredHead
    from drafthead.inference.core.engine_core import EngineCore
    from drafthead.serving.learning.loop import Learning

HELP = "serve a model over OpenAI's and Anthropic's HTTP APIs"
_KEY_VARIABLE = "DRAFTHEAD_API_KEY"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="the same as --target")
    add_engine_options(parser, max_new_tokens=None)
    parser.add_argument(
        "--served-model-name",
        action="append",
        default=[],
        metavar="NAME",
        help="the model's id for clients; may be repeated for further names (default: its hub id, "
        "or the last part of its path)",
    )
    parser.add_argument(
        "--response-template",
        metavar="FILE",
        help="how the model writes reasoning and tool calls: a response template in JSON or YAML, "
        "or a built-in dialect's name (default: recognised)",
    )
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--port",
        type=int,
        default=8000,
        help="the port; 0 takes any free one (default: %(default)s)",
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a further name of this server, such as its proxy's; may be repeated",
    )
    parser.add_argument(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let web pages of this origin, such as http://localhost:3000, use the server; may be "
        "repeated; * allows all",
    )
    parser.add_argument(
        "--api-key",
        action="append",
        default=[],
        metavar="KEY",
        help=f"a key for clients; may be repeated; {_KEY_VARIABLE} keeps keys out of the "
        "process list",
    )
    parser.add_argument(
        "--api-key-file",
        metavar="FILE",
        help="a file with one key on each line, and # before comments",
    )
    parser.add_argument(
        "--share-answers",
        action="store_true",
        help="draft from earlier answers even if requests name no user or cache key; timing may "
        "then tell one client of another's text",
    )
    parser.add_argument(
        "--learn", metavar="DIR", help="train the head on the traffic when idle, and keep it in DIR"
    )
    parser.add_argument(
        "--learn-share",
        type=float,
        default=0,
        metavar="SHARE",
        help="also give --learn this share of a busy server's time, from 0 to 0.5 (default: 0)",
    )


def _keys_in(text: str, source: str) -> list[str]:
    lines = [line.strip() for line in text.splitlines()]
    keys = [key.strip() for line in lines if not line.startswith("#") for key in line.split(",")]
    if not any(keys):
        raise DraftheadError(f"{source} holds no key. Leave it out to serve without one.")
    if not all(key.isprintable() and " " not in key for key in keys):
        raise DraftheadError(
            f"{source} has a key with a space or a control character. Give keys as UTF-8, on "
            "lines of their own or between commas."
        )
    return [key for key in keys if key]


def _api_keys(arguments: Namespace) -> list[str]:
    """Returns the keys of the flags, the variable and the file together."""
    keys = list(arguments.api_key)
    if not all(key.strip() for key in keys):
        raise DraftheadError("--api-key is empty. Leave it out to serve without a key.")
    if _KEY_VARIABLE in os.environ:
        keys += _keys_in(os.environ[_KEY_VARIABLE], _KEY_VARIABLE)
    if (path := arguments.api_key_file) is not None:
        try:
            keys += _keys_in(Path(path).expanduser().read_text("utf-8-sig"), path)
        except (OSError, UnicodeError) as error:
            raise DraftheadError(f"cannot read --api-key-file {path} as UTF-8: {error}") from error
    return keys


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        raise DraftheadError(f"cannot listen on port {port} of {host}: {error}") from error
    # A token is sent as soon as it is made.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _load(arguments: Namespace) -> EngineCore:
    from drafthead.inference.cuda.setup import warm_up

    core = load_engine_core(arguments)
    if core.target.tokenizer is None:
        raise DraftheadError(
            f"{core.target.name} has no tokenizer, and a server answers in text. Give --tokenizer."
        )
    warm_up(core)
    return core


def _check_same_target(learned: StoredHead, head: str) -> None:
    """Refuses a --head that is for another model than the learned head which takes its place."""
    from drafthead.heads.checkpoint import load_head

    try:
        wanted = load_head(head).target_name
    except DraftheadError:
        # The head that learning began with is no longer needed.
        if Path(head).name in [
            stage.get("name") for stage in learned.provenance.get("lineage", [])
        ]:
            return
        raise
    if wanted != learned.target_name:
        raise DraftheadError(
            f"{head} is a head for {wanted}, but {learned.name} has learned on "
            f"{learned.target_name}. Give --learn another folder, or leave --head out to go on."
        )


def _load_to_learn(arguments: Namespace, stack: ExitStack) -> tuple[EngineCore, Learning]:
    from drafthead.serving.learning.loop import Learning
    from drafthead.training.online.folder import OnlineFolder, is_trained

    if not arguments.learn.strip():
        raise DraftheadError("--learn is empty. Give it a folder.")
    if arguments.draft_model or arguments.fixed_tree:
        raise DraftheadError("--learn goes with neither --draft-model nor --fixed-tree.")
    if arguments.head == NONE:
        raise DraftheadError(f"--learn drafts with what it learns. Leave out --head {NONE}.")
    folder = OnlineFolder(Path(arguments.learn))
    stack.enter_context(folder.claim())
    if stored := folder.stored():
        if is_trained(stored.provenance):
            if arguments.head not in (None, AUTO, LOOKUP) and not arguments.target:
                _check_same_target(stored, arguments.head)
            instead = f", in place of {arguments.head}" if arguments.head else ""
            note(f"going on from the head in {folder.path}{instead}")
            arguments.head = str(folder.path)
        elif arguments.head in (None, AUTO, LOOKUP):
            arguments.target = arguments.target or stored.target_name
    core = _load(arguments)
    head = core.drafter.head_name if core.drafter else None
    learning = Learning(core, folder, head, arguments.learn_share)
    stack.enter_context(closing(learning))
    note(f"learning into {folder.path}, in process {learning.learner.pid}")
    return core, learning


def _check(arguments: Namespace) -> None:
    if arguments.model and arguments.target:
        raise DraftheadError("give the model once: as MODEL, or with --target.")
    if not all(name.strip() for name in arguments.served_model_name):
        raise DraftheadError("--served-model-name is empty.")
    if not 0 <= arguments.learn_share <= 0.5:
        raise DraftheadError(f"--learn-share must be from 0 to 0.5, not {arguments.learn_share}.")
    if arguments.learn_share and arguments.learn is None:
        raise DraftheadError("--learn-share needs --learn.")
    for origin in arguments.allow_origin:
        if not re.fullmatch(r"\*|null|[\w+.-]+://[^/*\s]+/?", origin):
            raise DraftheadError(
                f"--allow-origin takes * or an origin such as http://localhost:3000, not {origin}."
            )
    if arguments.max_new_tokens is not None and arguments.max_new_tokens < 1:
        raise DraftheadError(
            f"--max-new-tokens must be at least 1, not {arguments.max_new_tokens}."
        )


def _log_requests(stack: ExitStack) -> None:
    from drafthead.serving.responses import REQUEST_LOG

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    REQUEST_LOG.setLevel(logging.INFO)
    REQUEST_LOG.addHandler(handler)
    stack.callback(REQUEST_LOG.removeHandler, handler)


def run(arguments: Namespace) -> None:
    keys = _api_keys(arguments)
    _check(arguments)
    arguments.target = arguments.target or arguments.model
    # Before the model loads, so that a port in use is found at once.
    with _listen(arguments.host, arguments.port) as listener, ExitStack() as stack:
        announce_loading(arguments)
        from drafthead.serving.access import Access
        from drafthead.serving.app import make_server
        from drafthead.serving.served_model import ServedModel
        from drafthead.targets.chat.dialects import named_dialect

        named = arguments.response_template
        dialect = None if named is None else named_dialect(named)
        learning = None
        if arguments.learn is None:
            core = _load(arguments)
        else:
            core, learning = _load_to_learn(arguments, stack)
        access = Access(keys, arguments.host, arguments.allow_host, arguments.allow_origin)
        model = ServedModel(core, arguments.max_new_tokens, arguments.served_model_name, dialect)
        server = make_server(model, access, learning)
        _log_requests(stack)
        # uvicorn takes the signal over while it runs, and passes it on once the requests in flight
        # are done.
        previous = signal.signal(signal.SIGTERM, server.handle_exit)
        try:
            host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
            note(core.summary)
            if core.target.has_template:
                note(model.dialect.summary)
            url = f"http://{host}:{listener.getsockname()[1]}"
            note(f"a chat page is at {url}/")
            note(f"serving {model.id} at {url}/v1")
            server.run([listener])
        finally:
            signal.signal(signal.SIGTERM, previous)
