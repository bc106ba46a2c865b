"""The chat on a pseudo-terminal, and what the command says of itself."""

import os
import re
import select
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from drafthead.cli import COMMANDS, main

# It reports each conversation as the engine gets it, and what the garbage collector does by then.
REPORTING = """
import gc, sys
from drafthead.cli import chat, main

def report(engine, prompt, arguments, print_answer=chat.print_answer):
    assert gc.isenabled() and gc.get_freeze_count() > 100_000
    assert any(one is engine._core for one in gc.get_objects())  # which lists nothing frozen
    print("asked", [message["content"] for message in prompt if message["role"] == "user"])
    return print_answer(engine, prompt, arguments)

chat.print_answer = report
sys.exit(main())
"""


def test_the_chat_edits_lines_recalls_them_and_takes_a_paste_whole(chat_model, tmp_path):
    ours, theirs = os.openpty()
    words = [sys.executable, "-c", REPORTING, "chat", chat_model, "--max-new-tokens", "2"]
    env = os.environ | {"TERM": "xterm", "NO_COLOR": "", "HOME": str(tmp_path)}
    process = subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)

    def enter(keys):
        """Returns what is shown from then until the next prompt, which turns on bracketed paste."""
        os.write(ours, keys.encode())
        shown = b""
        while b"\x1b[?2004h" not in shown:
            assert select.select([ours], [], [], 120)[0], shown
            shown += os.read(ours, 4096)
        return shown.decode(errors="replace")

    try:
        assert "Green tokens were drafted" in enter("")
        assert "asked ['one']" in enter("oe\x1b[Dn\r")
        assert "asked ['one', 'one!']" in enter("\x1b[A!\r")
        assert "Alt-Enter" in (shown := enter("/help\r")) and "asked" not in shown
        assert "Did you mean /clear?" in enter("/claer\r")
        enter("/clear\r")
        enter("discarded\x03")
        assert r"asked ['a\n  b\nc']" in enter("\x1b[200~a\r  b\x1b[201~\x1b\rc\r")
        assert "error: the prompt has" in enter("x" * 300 + "\r")
        os.write(ours, b"\x04")
        assert process.wait(120) == 0
    finally:
        process.kill()
        os.close(ours)
    assert not list(tmp_path.iterdir())


def said(capsys, *words):
    with pytest.raises(SystemExit, match="0"):
        main(words)
    return capsys.readouterr().out


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_has_an_example_that_parses(name, capsys, monkeypatch):
    (example,) = re.findall(r"example:\n  drafthead (.*)", said(capsys, name, "--help"))
    monkeypatch.setattr(COMMANDS[name], "run", lambda arguments: 7)
    assert main(shlex.split(example)) == 7


def test_the_version_is_the_projects(capsys):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert said(capsys, "--version") == f"drafthead {project['version']}\n"
