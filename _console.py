"""What every command shares: error reporting, and text that is safe to print."""

import io
import json
import os
import re
import sys
import warnings
from collections.abc import Callable

from drafthead._errors import DraftheadError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out control characters, so that a model's or a file's text cannot steer the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r\n", "\n"))


def coloured(choice: str) -> bool:
    """Whether stdout gets colour, for a value of --color."""
    return choice == "always" or (choice == "auto" and sys.stdout.isatty() and not os.environ.get("NO_COLOR"))


def json_line(value: object) -> str:
    """The same for JSON, which of itself escapes only the first 32 characters."""
    text = json.dumps(value, ensure_ascii="utf" not in (sys.stdout.encoding or "utf").lower(), default=str)
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def note(text: str) -> None:
    """Remarks go to stderr, which leaves stdout to results."""
    print(printable(text), file=sys.stderr, flush=True)


def run_command(command: Callable[[], int | None]) -> int:
    """The exit status of a command, with bad input reported in place of a traceback."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that lacks a character
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            return command() or 0
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (DraftheadError, OSError) as error:
        note(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        note("interrupted")
        return 130
