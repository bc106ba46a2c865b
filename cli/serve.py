"""`drafthead serve`."""

from __future__ import annotations

import signal
import socket
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from drafthead.cli.options import add_engine_options, announce_loading, head_name, load_engine_core
from drafthead.utils.console import note
from drafthead.utils.errors import DraftheadError

if TYPE_CHECKING:
    from drafthead.inference.core.engine_core import EngineCore
    from drafthead.serving.learning.loop import Learning

HELP = "serve a model over OpenAI's HTTP API"


def add_arguments(parser: ArgumentParser) -> None:
    add_engine_options(parser, max_new_tokens=1024)
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--port", type=int, default=8000, help="0 takes any free one (default: %(default)s)"
    )
    parser.add_argument(
        "--api-key", metavar="KEY", help="what clients must send as their bearer token"
    )
    parser.add_argument(
        "--learn", metavar="DIR", help="train the head on the traffic when idle, and keep it in DIR"
    )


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
        raise DraftheadError(f"{core.target.name} has no tokenizer, and a server answers in text.")
    warm_up(core)
    return core


def _load_to_learn(arguments: Namespace, stack: ExitStack) -> tuple[EngineCore, Learning]:
    from drafthead.heads.names import LOOKUP
    from drafthead.serving.learning.loop import Learning
    from drafthead.training.online.folder import OnlineFolder, is_trained

    if not arguments.learn.strip():
        raise DraftheadError("--learn is empty. Give it a folder.")
    if arguments.draft_model or arguments.fixed_tree:
        raise DraftheadError("--learn goes with neither --draft-model nor --fixed-tree.")
    folder = OnlineFolder(Path(arguments.learn))
    stack.enter_context(folder.claim())
    if stored := folder.stored():
        if is_trained(stored.provenance):
            note(f"going on from the head in {folder.path}")
            arguments.head = str(folder.path)
        elif arguments.head in (None, LOOKUP):
            arguments.target = arguments.target or stored.target_name
    arguments.head = head_name(arguments) or LOOKUP
    core = _load(arguments)
    learning = Learning(core, folder, arguments.head if core.drafter else None)
    stack.enter_context(closing(learning))
    note(f"learning into {folder.path}, in process {learning.learner.pid}")
    return core, learning


def run(arguments: Namespace) -> None:
    if arguments.api_key is not None and not arguments.api_key.strip():
        raise DraftheadError("--api-key is empty. Leave it out to serve without a key.")
    if arguments.max_new_tokens < 1:
        raise DraftheadError(
            f"--max-new-tokens must be at least 1, not {arguments.max_new_tokens}."
        )
    announce_loading(arguments)
    # Before the model loads, so that a port in use is found at once.
    with _listen(arguments.host, arguments.port) as listener, ExitStack() as stack:
        from drafthead.serving.app import make_server

        learning = None
        if arguments.learn is None:
            core = _load(arguments)
        else:
            core, learning = _load_to_learn(arguments, stack)
        server = make_server(core, arguments.api_key, arguments.max_new_tokens, learning)
        # uvicorn takes the signal over while it runs, and passes it on once the requests in hand
        # are done.
        previous = signal.signal(signal.SIGTERM, server.handle_exit)
        try:
            host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
            note(core.summary)
            note(f"serving {core.target.name} at http://{host}:{listener.getsockname()[1]}/v1")
            server.run([listener])
        finally:
            signal.signal(signal.SIGTERM, previous)
