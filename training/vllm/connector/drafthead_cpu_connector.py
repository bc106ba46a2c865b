"""Lets vLLM's CPU build write hidden states. It runs in vLLM's environment, and imports no drafthead.

vLLM's own connector copies them through CUDA streams and pinned memory.
"""

import os
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import save_file
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import (
    ExampleHiddenStatesConnector,
)

_FINISHED_COPY = SimpleNamespace(query=lambda: True)  # stands for a CUDA event


class CpuHiddenStatesConnector(ExampleHiddenStatesConnector):  # type: ignore[misc]
    def _submit_async_write(self, pending: Any) -> None:
        """Writes a finished request's file at once."""
        if not self._is_tp_rank_zero:
            return
        blocks = self._kv_cache[torch.tensor(pending.block_ids)]  # [blocks, taps, slots, width]
        states = blocks.transpose(1, 2).flatten(0, 1)[: len(pending.token_ids)].contiguous()
        try:
            save_file({"hidden_states": states, "token_ids": pending.token_ids}, pending.filename)
        finally:
            if (lock := self._lock_fds.pop(pending.req_id, None)) is not None:
                os.close(lock)
        self._req_copy_events[pending.req_id] = _FINISHED_COPY
