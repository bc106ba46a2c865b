"""Sends a captured step's inputs to the device, in one buffer and one copy."""

import math

import torch
from torch import Tensor

from drafthead.inference.core.sequence import Sequence
from drafthead.inference.request import SamplingParams
from drafthead.inference.sampling.sampler import Stages, sampling_numbers
from drafthead.inference.spec_decode.plan import STATIC_CHAINS
from drafthead.targets.kv_cache.batch import HostBatch, StaticBatch
from drafthead.targets.kv_cache.cache import KVCache
from drafthead.targets.target import Target

_ALIGNMENT = 16  # bytes
_WINDOW_TABLES = ("target_window_tables", "drafter_window_tables")


class StepInputs:
    """Holds a number of rows. Those past the requests are padding: greedy, with an empty text."""

    def __init__(
        self, target: Target, caches: list[KVCache], rows: int, table_width: int, stages: Stages
    ) -> None:
        self._caches = caches  # the target's and the drafter's
        self._padding_numbers = list(sampling_numbers(SamplingParams(), target.vocab_size).values())
        fields = {
            "starts": (torch.int64, (rows, 1)),
            "rope_offsets": (torch.int64, (rows, 1)),
            "roots": (torch.int64, (rows,)),
            "lookup_tokens": (torch.int64, (rows, STATIC_CHAINS[-1])),
            "lookup_scores": (torch.float32, (rows, STATIC_CHAINS[-1])),
            "keys": (torch.int64, (rows, 2)),
            "numbers": (torch.float32, (rows, len(self._padding_numbers))),
            "state_slots": (torch.int64, (rows,)),
            "tables": (torch.int32, (rows, table_width)),
        }
        for name, cache in zip(_WINDOW_TABLES, caches, strict=True):
            if cache.windowed:
                fields[name] = fields["tables"]
        spans = {}
        size = 0
        for name, (dtype, shape) in fields.items():
            spans[name] = slice(size, size + math.prod(shape) * dtype.itemsize)
            size = math.ceil(spans[name].stop / _ALIGNMENT) * _ALIGNMENT
        self._host_bytes = torch.zeros(
            size, dtype=torch.uint8, pin_memory=target.device.type == "cuda"
        )
        self._device_bytes = torch.zeros(size, dtype=torch.uint8, device=target.device)

        def views(memory: Tensor) -> dict[str, Tensor]:
            return {
                name: memory[spans[name]].view(dtype).view(shape)
                for name, (dtype, shape) in fields.items()
            }

        self._host = {name: view.numpy() for name, view in views(self._host_bytes).items()}
        self.tensors = views(self._device_bytes)
        self._stages = stages
        # Biases and counts are as wide as the vocabulary, and each request's lie on the device.
        self._zeros = torch.zeros(2, target.vocab_size, device=target.device)
        if stages.bias:
            self.tensors["bias"] = self._zeros[0].repeat(rows, 1)
        if stages.penalties:
            self.tensors["counts"] = self._zeros.repeat(rows, 1, 1)

    def batches(self) -> list[StaticBatch]:
        """Returns the rows as they lie in the target's cache, and in the drafter's."""
        starts, tables, slots = (self.tensors[name] for name in ("starts", "tables", "state_slots"))
        offsets = self.tensors["rope_offsets"], None
        return [
            StaticBatch(cache, starts, tables, self.tensors.get(name), slots, own)
            for name, cache, own in zip(_WINDOW_TABLES, self._caches, offsets, strict=True)
        ]

    def send(self, sequences: list[Sequence], lookup_length: int) -> None:
        """Fills the first rows from the requests, and copies them to the device.

        The copy does not block, which is safe as each step ends in a read before the next writes.
        """
        host = self._host
        count = len(sequences)
        cached = [one.target_kv for one in sequences], [one.drafter_kv for one in sequences]
        HostBatch(cached[0]).fill_tables(host["tables"])
        for name, rows in zip(_WINDOW_TABLES, cached, strict=True):
            if name in host:
                HostBatch(rows).in_window().fill_tables(host[name])
        host["state_slots"][:count] = [row.state_slot for row in cached[0]]
        host["state_slots"][count:] = 0
        host["starts"][count:] = host["rope_offsets"][count:] = 0
        host["rope_offsets"][:count, 0] = [row.rope_offset for row in cached[0]]
        host["lookup_scores"][count:] = 0  # the remains of two chains need not form a tree
        host["starts"][:count, 0] = [len(sequence.tokens) - 1 for sequence in sequences]
        host["roots"][:count] = [sequence.tokens[-1] for sequence in sequences]
        if lookup_length:
            chains = [sequence.updated_lookup().chain(lookup_length) for sequence in sequences]
            host["lookup_tokens"][:count, :lookup_length] = [chain.tokens for chain in chains]
            host["lookup_scores"][:count, :lookup_length] = [chain.scores for chain in chains]
        samplings = [sequence.sampling for sequence in sequences]
        if self._stages.sampling or self._stages.penalties:
            host["keys"][:count] = [sampling.key for sampling in samplings]
            host["numbers"][:count] = [sampling.numbers for sampling in samplings]
            host["numbers"][count:] = self._padding_numbers
        self._device_bytes.copy_(self._host_bytes, non_blocking=True)

        if self._stages.bias:
            biases = [self._zeros[0] if one.bias is None else one.bias for one in samplings]
            torch.stack(biases, out=self.tensors["bias"][:count])
        if self._stages.penalties:
            counts = [self._zeros if one.counts is None else one.counts for one in samplings]
            torch.stack(counts, out=self.tensors["counts"][:count])
