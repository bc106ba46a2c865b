"""guidellm loads the server with concurrent chats, and both count the same requests and tokens.

Usage: guidellm_check.py GUIDELLM
"""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from drafthead.benchmarks.serving.http_server import DRAFTHEAD, HttpServer

NUM_REQUESTS = 12
NUM_TOKENS = 32  # of each prompt, and of each answer


def main() -> None:
    with ExitStack() as stack:
        report = Path(stack.enter_context(TemporaryDirectory()), "report.json")
        server = HttpServer(stack, *DRAFTHEAD)
        options = {
            "--backend": f"kind=openai_http,target={server.url}",
            "--profile": "kind=concurrent,streams=4",
            "--constraint": f"kind=max_requests,count={NUM_REQUESTS}",
            "--data": f"kind=synthetic_text,prompt_tokens={NUM_TOKENS},output_tokens={NUM_TOKENS}",
            "--output": f"kind=json,path={report}",
        }
        words = [word for pair in options.items() for word in pair]
        run = subprocess.run([sys.argv[1], "run", *words], capture_output=True, text=True)
        if run.returncode:
            raise SystemExit(run.stdout + run.stderr)
        (benchmark,) = json.loads(report.read_bytes())["benchmarks"]
        generated = server.metrics()["generated_tokens_total"]
    totals = benchmark["metrics"]["request_totals"]
    received = benchmark["metrics"]["output_token_count"]["successful"]["total_sum"]
    print(f"requests: {totals}; tokens: {received:.0f} received, {generated:.0f} generated")
    is_whole = totals["successful"] == totals["total"] == NUM_REQUESTS
    raise SystemExit(not (is_whole and received == generated == NUM_REQUESTS * NUM_TOKENS))


if __name__ == "__main__":
    main()
