"""Any family's own forward, with taps and packed weights lent to it for the length of one call."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.cache_utils import Cache, CacheLayerMixin

from drafthead.targets.backends.base import Taps, TargetOutput, join_taps
from drafthead.targets.kernels.attention import tree_attention
from drafthead.targets.kernels.cpu.linear import pack_layers
from drafthead.targets.kv_cache.layout import AttentionLayout
from drafthead.targets.models.rotary import at_lengths, length_threshold
from drafthead.targets.target import Target, model_lock
from drafthead.utils.errors import DraftheadError


def in_one_piece(target: Target) -> bool:
    """False for a target that is sharded, or spread over devices."""
    return all(
        type(weight) is nn.Parameter and weight.device == target.device
        for weight in target.model.parameters()
    )


def layer_windows(config: Any) -> dict[str, dict[str, int]]:
    """For each type of layer, the arguments of `additive_mask`. KeyError if no mask serves one."""
    window = getattr(config, "sliding_window", None)
    chunk = getattr(config, "attention_chunk_size", None)
    uniform = "full_attention"
    if window:
        uniform = "sliding_attention"
    elif chunk:
        uniform = "chunked_attention"
    masks: dict[str, Any] = {
        "full_attention": {},
        "sliding_attention": {"window": window},
        "chunked_attention": {"chunk": chunk},
    }
    return {kind: masks[kind] for kind in getattr(config, "layer_types", None) or [uniform]}


@contextmanager
def _lent(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Overrides modules' `forward`, except where another library's hook has done so."""
    free = [module for module in forwards if "forward" not in vars(module)]
    try:
        for module in free:
            vars(module)["forward"] = forwards[module]
        yield
    finally:
        for module in free:
            vars(module).pop("forward", None)


class HFModel:
    """Calls the model and leaves it as it was, so its `generate` is an independent baseline."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.packed = pack_layers(target.model)
        self.accepts = inspect.signature(target.model.forward).parameters
        self._cache_name = next(
            (n for n in ("cache", "cache_params") if n in self.accepts), "past_key_values"
        )

    def __call__(
        self, tokens: Tensor, cache: Any, taps: Taps, num_logits: int, **inputs: Any
    ) -> TargetOutput:
        found: dict[int, Tensor] = {}
        inputs[self._cache_name] = cache
        # Gemma 4 leaves tokens without logits out of its last layers, and so out of the taps there.
        skips_tokens = getattr(self.target.config, "num_kv_shared_layers", 0)
        if "logits_to_keep" in self.accepts and not (taps and skips_tokens):
            inputs["logits_to_keep"] = num_logits
        with ExitStack() as stack:
            stack.enter_context(model_lock(self.target.model))
            stack.enter_context(_lent(self.packed))
            for tap in taps:
                stack.callback(self._hook(tap, found).remove)
            output = self.target.model(input_ids=tokens, use_cache=True, return_dict=True, **inputs)
        states = [self._checked(tap, found.get(tap), tokens) for tap in taps]
        logits = output.logits[:, -num_logits:].to(tokens.device)
        return TargetOutput(logits, join_taps(states, tokens))

    def _checked(self, tap: int, state: Tensor | None, tokens: Tensor) -> Tensor:
        """One hidden state for each token.

        Some families pass several residual streams from layer to layer.
        """
        target = self.target
        # Gemma 3n's, which attention reads.
        active_stream = getattr(target.config, "altup_active_idx", None)
        if state is not None and state.ndim == 4 and active_stream is not None:
            state = state[active_stream]
        if state is None:
            raise DraftheadError(
                f"{target.name} does not run layer {tap}, so a head cannot read its hidden state."
            )
        # The final state may be projected to the embedding's width, as in OPT.
        width = state.shape[-1] if tap == target.num_layers else target.hidden_size
        if state.shape == (*tokens.shape, width):
            return state
        raise DraftheadError(
            f"hidden state {tap} of {target.name} has shape {list(state.shape)}, not {[*tokens.shape, width]}: "
            "a head reads one residual stream. Try a kind that reads only the final state, such as eagle or medusa."
        )

    def _hook(self, tap: int, found: dict[int, Tensor]) -> RemovableHandle:
        """Hooks, as the meaning of `output_hidden_states=[i]` differs between releases."""

        def keep_input(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
            found[tap] = args[0] if args else kwargs["hidden_states"]

        def keep_output(_: nn.Module, args: object, output: Tensor | tuple[Tensor, ...]) -> None:
            found[tap] = output if isinstance(output, Tensor) else output[0]

        decoder: nn.Module = self.target.decoder
        if tap == self.target.num_layers:
            return decoder.register_forward_hook(keep_output)
        if tap == self.target.num_layers + 1:  # the last layer's output, before the final norm
            return self.target.layers[-1].register_forward_hook(keep_output)
        return self.target.layers[tap].register_forward_pre_hook(keep_input, with_kwargs=True)


class _SlotLayer(CacheLayerMixin):  # type: ignore[misc]
    """Shows one layer of a KV cache to transformers.

    It has full length even under a sliding window.
    """

    is_sliding = False

    def __init__(self, layout: AttentionLayout, index: int, reported_length: int) -> None:
        super().__init__()
        self.layout = layout
        self.index = index
        self.reported_length = reported_length

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The KV cache allocates on the first write."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys = self.layout.store((self.index, "keys"), key_states)
        values = self.layout.store((self.index, "values"), value_states)
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.layout.end, 0

    def get_seq_length(self) -> int:
        return self.reported_length

    def get_max_length(self) -> int:
        return -1


class HFForward:
    """Verifies a tree with the stock forward, given a 4D mask, positions and our KV cache."""

    def __init__(self, model: HFModel) -> None:
        self.model = model
        self.target = model.target
        self.label = "stock forward" + (", packed weights" if model.packed else "")
        # Ragged rows have no one length, so a model must not depend on it. The probe changes it to
        # find out.
        self.reported_length = 0
        self._windows = layer_windows(self.target.config)
        self._threshold = length_threshold(self.target.config)
        self._rotaries = [
            module for module in self.target.decoder.modules() if hasattr(module, "rope_type")
        ]

    def __call__(
        self,
        tokens: Tensor,
        layout: AttentionLayout,
        taps: Taps,
        num_logits: int,
        prompt_length: int = 0,
    ) -> TargetOutput:
        target = self.target
        config = self.target.decoder.config
        masks = {
            kind: layout.additive_mask(target.dtype, **window)
            for kind, window in self._windows.items()
        }
        attention_blocks = range(max(target.num_layers, target.config.num_hidden_layers))
        cache = Cache(
            layers=[_SlotLayer(layout, index, self.reported_length) for index in attention_blocks]
        )
        # Nodes past the end of the context are never emitted, but must not index past a table of
        # positions.
        positions = layout.positions.clamp(max=target.context - 1)
        mask = masks if len(masks) > 1 else next(iter(masks.values()))
        with model_lock(target.model):
            rotaries: dict[nn.Module, Callable[..., Any]] = {}
            if self._threshold:  # `generate` passes a prompt whole, and then each token alone
                lengths = (positions + 1).clamp(min=prompt_length)
                rotaries = {
                    module: at_lengths(module.forward, lengths, self._threshold)
                    for module in self._rotaries
                }
            attention = config._attn_implementation
            try:
                config._attn_implementation = tree_attention(target.model, attention)
                with _lent(rotaries):
                    return self.model(
                        tokens, cache, taps, num_logits, attention_mask=mask, position_ids=positions
                    )
            finally:
                config._attn_implementation = attention
