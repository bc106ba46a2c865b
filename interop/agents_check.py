"""Five client libraries, at their default settings, each run a whole tool loop against one server.

Usage: agents_check.py PYTHON [FLAGS OF THE SERVER], where that Python has agents.txt installed.
"""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from drafthead.benchmarks.serving.http_server import DRAFTHEAD, HttpServer

MODEL = ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "--quantize", "int8"]
# The clients get no other variables, so they know of no proxy, account or tracing service.
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


def main() -> None:
    python, *flags = sys.argv[1:]
    with ExitStack() as stack:
        server = HttpServer(stack, *DRAFTHEAD, *(flags or MODEL), "--served-model-name", "local")
        addresses = {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}
        keys = {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}
        side = Path(__file__).with_name("agents_side.py")
        status = subprocess.run([python, side], env=QUIET | addresses | keys).returncode
        print(server.log if status else "all the loops have finished")
    raise SystemExit(status)


if __name__ == "__main__":
    main()
