"""Tiny random targets, and drafters whose hits and misses are scripted."""

import random
from dataclasses import replace

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from drafthead.heads.kinds import new_head
from drafthead.inference import Engine
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.loading import load_core
from drafthead.inference.spec_decode.drafter import Drafter, DraftLevel
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.loading.pretrained import load_target

COMMON = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
WINDOW = {
    "sliding_window": 6,
    "head_dim": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [1.0, 2.0, 4.0, 8.0],
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 32,
}

# name: (model type, whether trees are exact, config). Every window and threshold lies within 16
# tokens.
FAMILIES = {
    "llama": ("llama", True, {}),
    "yarn": ("llama", True, {"rope_parameters": YARN}),
    "qwen2": ("qwen2", True, {}),
    "qwen3": ("qwen3", True, {"head_dim": 8}),
    "phi3": ("phi3", True, {}),
    "granite": (
        "granite",
        True,
        {"logits_scaling": 2.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    ),
    "gpt2": ("gpt2", True, {"num_key_value_heads": 4}),
    "neox": ("gpt_neox", True, {}),
    "opt": ("opt", True, {"ffn_dim": 48, "init_std": 0.2}),
    "mixtral": ("mixtral", True, {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", True, MOE),
    "deepseek_v3": (
        "deepseek_v3",
        True,
        {
            "num_key_value_heads": 4,
            "q_lora_rank": 16,
            "kv_lora_rank": 8,
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 8,
        }
        | {
            "v_head_dim": 8,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
        }
        | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    ),
    "mistral": ("mistral", True, {"sliding_window": 6}),
    "gemma2": (
        "gemma2",
        True,
        WINDOW | {"final_logit_softcapping": 5.0, "attn_logit_softcapping": 2.0},
    ),
    "gemma3": ("gemma3_text", True, WINDOW),
    "gemma4": (
        "gemma4_text",
        True,
        WINDOW
        | {
            "global_head_dim": 16,
            "vocab_size_per_layer_input": 48,
            "hidden_size_per_layer_input": 4,
            "num_kv_shared_layers": 2,
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        True,
        WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": YARN},
    ),
    "cohere2": ("cohere2", True, WINDOW | {"logit_scale": 0.5}),
    "olmo3": ("olmo3", True, WINDOW),
    "dynamic_rope": (
        "llama",
        True,
        {
            "max_position_embeddings": 16,
            "rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0},
        },
    ),
    "longrope": (
        "phi3",
        True,
        {"original_max_position_embeddings": 16, "rope_parameters": LONG_ROPE},
    ),
    "llama4": (
        "llama4_text",
        False,
        {
            "head_dim": 8,
            "intermediate_size_mlp": 48,
            "num_local_experts": 2,
            "attention_chunk_size": 6,
        }
        | {"floor_scale": 12, "attn_scale": 1.0},
    ),
    "llama4_untuned": (
        "llama4_text",
        True,
        {
            "head_dim": 8,
            "intermediate_size_mlp": 48,
            "num_local_experts": 2,
            "attention_chunk_size": 6,
        }
        | {"attn_temperature_tuning": False},
    ),
    "qwen3_next": ("qwen3_next", False, LINEAR | MOE | {"shared_expert_intermediate_size": 16}),
    "qwen3_5": ("qwen3_5_text", True, LINEAR | {"head_dim": 32}),
    "lfm2": (
        "lfm2",
        True,
        {"layer_types": ["conv", "full_attention", "conv", "conv"], "conv_bias": True},
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        True,
        LINEAR | MOE | {"head_dim": 32, "shared_expert_intermediate_size": 24},
    ),
    "smollm3": ("smollm3", True, {"no_rope_layer_interval": 2}),
    "ministral": ("ministral", True, WINDOW),
    "phi4_mini": ("phi3", True, {"sliding_window": 6, "partial_rotary_factor": 0.5}),
    "gemma4_moe": (
        "gemma4_text",
        True,
        WINDOW
        | {
            "global_head_dim": 16,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": 5.0,
        }
        | {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 16,
        },
    ),
    "gemma4_unified": ("gemma4_unified_text", True, WINDOW | {"global_head_dim": 16}),
    "mamba2": (
        "mamba2",
        False,
        {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    ),
    "mpt": ("mpt", False, {"max_seq_len": 128}),
    "bloom": ("bloom", False, {}),
    "falcon_alibi": ("falcon", False, {"alibi": True}),
    # In no table: its local layers go by slot, which only the probe can find out.
    "gpt_neo": (
        "gpt_neo",
        False,
        {"attention_types": [[["global", "local"], 2]], "window_size": 12},
    ),
}

# Those that have a reader.
FAST_FAMILIES = [
    "llama",
    "mistral",
    "ministral",
    "qwen2",
    "qwen3",
    "phi3",
    "phi4_mini",
    "smollm3",
    "lfm2",
    "qwen3_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma3",
    "gemma4",
    "gemma4_moe",
    "gemma4_unified",
]

CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m['role'][0] }}:{{ m['content'] }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def make_model(family="llama", seed=0, **changes):
    model_type, _, config = FAMILIES[family]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **(COMMON | config | changes))
    )
    return randomise_norms(model).eval().requires_grad_(False)


def quantizable_model(family, **changes):
    """Every matrix has a multiple of 32 inputs, and none blows up the rounding of those."""
    config = COMMON | FAMILIES[family][2]
    widths = [
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
        "hidden_size_per_layer_input",
        "intermediate_size",
    ]
    sizes = {name: 32 for name in widths if config.get(name)} | {"initializer_range": 0.05}
    return make_model(family, **sizes | changes)


def randomise_norms(module):
    """Norm weights and biases start as constants, which hides a missing or misplaced one."""
    for weight in module.parameters():
        if weight.numel() > 1 and weight.std() == 0:
            weight.data += 0.3 * torch.randn_like(weight)
    for name, buffer in module.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.4)
    return module


def byte_tokenizer(template=CHAT_TEMPLATE):
    """257 tokens: one for each byte, and <end>."""
    vocab = {
        piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))
    }
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    )


def word_tokenizer(size):
    """With no BOS, unknown token or template."""
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(size)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def save(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    return str(folder)


def random_prompts(count, vocab=48, longest=12, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(vocab), k=rng.randint(1, longest)) for _ in range(count)]


def reference(model, prompt, count, **options):
    """transformers' own greedy output."""
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options
    )
    return output[0, len(prompt) :].tolist()


def random_head(model, kind="eagle3", vocab=24, **options):
    """Bound, with random norms and a draft vocabulary that is not the identity."""
    target = load_target(model)
    head = new_head(kind, target, vocab, options.pop("taps", None), options)
    torch.manual_seed(1)
    head.vocab.copy_(torch.randperm(target.vocab_size)[:vocab].sort().values)
    return randomise_norms(head).bind(target)


class Scripted(Drafter):
    """Knows the true texts.

    `ranks[position % len(ranks)]` is where it puts the true token; None is nowhere.
    """

    def __init__(self, texts, vocab_size, ranks=(0,), sureness=1):
        self.texts, self.size, self.ranks, self.sureness = texts, vocab_size, ranks, sureness

    def _level(self, batch, width, depth):
        logits = torch.zeros(len(batch.sequences), width, self.size)
        for row, sequence in enumerate(batch.sequences):
            known = sequence.state
            text = next((text for text in self.texts if text[: len(known)] == known), [])
            position = len(known) + depth
            true = text[position] if position < len(text) else 0
            rank = self.ranks[position % len(self.ranks)]
            logits[row, :, true] = {0: 20, 1: 19.9, None: -20}[rank]
            logits[row, :, (true + 1) % self.size] = 0 if rank == 0 else 20
        return DraftLevel(logits * self.sureness, batch, depth=depth)

    def prefill(self, sequence, tokens, hidden_states):
        sequence.state, sequence.length = list(tokens), len(tokens) - 1

    def begin(self, batch, roots):
        return self._level(batch, 1, 0)

    def extend(self, level, tokens, parents, mask):
        return self._level(level.batch, tokens.shape[1], level.depth + 1)

    def extend_cache(self, batch, tokens, hidden_states, counts):
        for row, sequence in enumerate(batch.sequences):
            sequence.state = sequence.state + tokens[row, : counts[row]].tolist()


def prefill(backend, tokens, taps=(), spare=64):
    """The output for a text, and the batch that holds it in a cache of its own."""
    sequence = KVSequence.alone(len(tokens) + spare)
    return backend.prefill(sequence, tokens, taps), HostBatch([sequence])


def step(core):
    """The outputs of one step."""
    groups = list(core.scheduler.groups)
    core.step()
    return [group.outputs.popleft() for group in groups for _ in range(len(group.outputs))]


def finish(core):
    """The last output of each unfinished request, by its id."""
    outputs = [output for outputs in iter(lambda: step(core), []) for output in outputs]
    return {output.request_id: output for output in outputs if output.is_last}


def is_idle(core):
    return not core.scheduler.groups and not core.kv_cache_manager.pool.num_held


def core_with(model, drafter, nodes=6, lookup=False, **options):
    plain = load_core(None, model, tree_nodes=nodes, **options)
    return EngineCore(plain.backend, drafter, replace(plain.config, lookup=lookup))


def engine_with(*arguments, **options):
    return Engine(core_with(*arguments, **options))


def ids(completions):
    return [completion.token_ids for completion in completions]
