"""What every command shares: error reporting, and text that is safe to print."""

import io
import json
import os
import re
import sys
import warnings
from collections.abc import Callable

from drafthead.utils.errors import DraftheadError

# Control characters, those that reorder or break a line, and halves of a character.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, so that a model's or a file's text cannot steer a terminal."""
    return _CONTROL.sub(_spelled, text.replace("\r\n", "\n"))


def _spelled(found: re.Match[str]) -> str:
    code = ord(found[0])
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"


def printable_json(text: str) -> str:
    """Does `printable` for JSON text, in which `json` escapes only the first 32 characters."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def coloured(choice: str) -> bool:
    """Returns whether stdout gets colour, for a value of --color."""
    return choice == "always" or (
        choice == "auto" and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    )


def json_line(value: object) -> str:
    """Writes a value as one line of JSON, in characters that stdout can encode."""
    is_unicode = "utf" in (sys.stdout.encoding or "utf").lower()
    return printable_json(json.dumps(value, ensure_ascii=not is_unicode, default=str))


def note(text: str) -> None:
    """Remarks go to stderr, which leaves stdout to results."""
    print(printable(text), file=sys.stderr, flush=True)


def run_command(command: Callable[[], int | None]) -> int:
    """Runs a command and returns its exit status. Bad input is reported without a traceback."""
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
