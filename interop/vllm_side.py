"""Serves each export in vLLM's environment as its launch command would, and records drafts."""

import json
import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_V2_MODEL_RUNNER": "0",  # the drafts are read off the V1 runner
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "HF_HUB_OFFLINE": "1",
}

from vllm import LLM, SamplingParams
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

SMALL = {
    "max_model_len": 128,
    "max_num_seqs": 1,
    "max_num_batched_tokens": 128,
    "kv_cache_memory_bytes": 1 << 29,
}
PLAIN = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "async_scheduling": False,
}


def listed(rows: Any) -> list[int]:
    return [int(token) for token in rows[0] if token >= 0]


def serve(options: dict[str, Any], prompt: list[int], stem: Path) -> None:
    log = os.open(f"{stem}.log", os.O_WRONLY | os.O_CREAT, 0o644)
    for stream in 1, 2:
        os.dup2(log, stream)
    engine = LLM(**options, **SMALL, **PLAIN)
    propose = GPUModelRunner.propose_draft_token_ids
    text = list(prompt)
    drafts = []

    def recording(runner: Any, scheduled: Any, sampled: Any, *rest: Any) -> Any:
        text.extend(listed(sampled))
        drafted = propose(runner, scheduled, sampled, *rest)
        drafts.append((len(text) - 1, listed(drafted)))
        return drafted

    GPUModelRunner.propose_draft_token_ids = recording
    engine.generate(
        {"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=32, detokenize=False)
    )
    Path(f"{stem}.json").write_text(json.dumps({"text": text, "drafts": drafts}))


if __name__ == "__main__":
    work = Path(sys.argv[1])
    jobs = json.loads((work / "jobs.json").read_text())
    # A process for each engine, forked so that vLLM is imported once.
    for name, job in jobs.items():
        child = multiprocessing.get_context("fork").Process(
            target=serve, args=(job["options"], job["prompt"], work / name)
        )
        child.start()
        child.join()
