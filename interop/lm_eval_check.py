"""lm-eval scores the server as it scores its own transformers back end, on two local tasks.

Usage: lm_eval_check.py LM_EVAL
"""

import json
import math
import os
import random
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from drafthead.benchmarks.serving.http_server import DRAFTHEAD, TEXT, HttpServer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_ROWS = 16
TOLERANCE = 1e-3  # of a log-likelihood
TASKS: dict[str, dict[str, Any]] = {
    "sums_choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "sums_written": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[label]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}


def write_tasks(folder: Path) -> None:
    rng = random.Random(0)
    lines = []
    for _ in range(NUM_ROWS):
        first = rng.randint(3, 30)
        second = rng.randint(1, 9)
        label = rng.randrange(3)
        choices = [str(first + second + place - label) for place in range(3)]
        question = f"2 + 5 = 7\n13 + 4 = 17\n{first} + {second} ="
        lines.append(json.dumps({"question": question, "choices": choices, "label": label}))
    rows = folder / "rows.jsonl"
    rows.write_text("\n".join(lines))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(rows)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "doc_to_text": "question",
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))


def evaluate(folder: Path, model: str, *options: str) -> tuple[dict[str, float], list[Any]]:
    """Returns the scores, and the response to each of lm-eval's requests."""
    out = folder / model
    command = [sys.argv[1], "--model", model, *options, "--tasks", ",".join(TASKS)]
    command += ["--include_path", str(folder), "--output_path", str(out), "--log_samples"]
    run = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"HF_DATASETS_OFFLINE": "1"}
    )
    if run.returncode:
        raise SystemExit(run.stderr)
    (results,) = (json.loads(path.read_bytes())["results"] for path in out.rglob("results_*.json"))
    scores = {
        name: results[name][f"{task['metric_list'][0]['metric']},none"]
        for name, task in TASKS.items()
    }
    lines = [
        line for path in sorted(out.rglob("samples_*")) for line in path.read_text().splitlines()
    ]
    return scores, [response for line in lines for response in json.loads(line)["filtered_resps"]]


def agree(ours: Any, theirs: Any) -> bool:
    """Says whether two responses agree: texts, or a log-likelihood and whether it is greedy."""
    if isinstance(ours, str):
        return bool(ours == theirs)
    is_close = math.isclose(float(ours[0]), float(theirs[0]), abs_tol=TOLERANCE)
    return is_close and ours[1] == theirs[1]


def main() -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        write_tasks(folder)
        server = HttpServer(stack, *DRAFTHEAD)
        settings = f"model={MODEL},base_url={server.url}{TEXT},tokenizer_backend=huggingface"
        scores, responses = evaluate(
            folder, "local-completions", "--model_args", f"{settings},num_concurrent=4"
        )
        server.stop()
        settings = f"pretrained={MODEL},dtype=float32"
        expected_scores, expected = evaluate(
            folder, "hf", "--model_args", settings, "--device", "cpu"
        )
    num_equal = sum(agree(*pair) for pair in zip(responses, expected, strict=True))
    print(f"the server: {scores}\ntransformers: {expected_scores}")
    print(f"{num_equal} of {len(expected)} responses agree")
    raise SystemExit(scores != expected_scores or num_equal != 4 * NUM_ROWS)


if __name__ == "__main__":
    main()
