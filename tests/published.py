"""Checkpoints that none of our code wrote: stock transformers layers under each project's names."""

import itertools
import json

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoModel

import tiny
from drafthead.targets.loading.pretrained import load_target

MODEL = tiny.make_model(num_hidden_layers=8)
TARGET, TEXT = load_target(MODEL), [7, 3, 9, 14, 2, 30, 21, 5, 11, 40]
BEFORE_NORM = []
LAST_OUTPUT = 9  # the last layer's output, which transformers gives only after the final norm
with MODEL.model.norm.register_forward_pre_hook(lambda _, inputs: BEFORE_NORM.extend(inputs)):
    STATES = (
        *MODEL(torch.tensor([TEXT[:-1]]), output_hidden_states=True).hidden_states,
        *BEFORE_NORM,
    )
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SIZES |= {"num_hidden_layers": 1, "vocab_size": 48, "rms_norm_eps": 1e-3, "rope_theta": 50.0}


def stock(model_type, config):
    torch.manual_seed(3)
    keys = {
        key: config[key]
        for key in (*SIZES, "head_dim", "rope_scaling", "attention_bias")
        if key in config
    }
    built = AutoConfig.for_model(model_type, **json.loads(json.dumps(keys)), initializer_range=0.2)
    return tiny.randomise_norms(
        AutoModel.from_config(built, attn_implementation="eager")
    ).requires_grad_(False)


def norm(x, weight):
    return weight * x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt()


def attention(model, layer, x, causal=True, window=None):
    size = x.shape[1]
    mask = torch.zeros(1, 1, size, size)
    for i in range(size):
        for j in range(size):
            if (causal and j > i) or (window and i - j >= window):
                mask[0, 0, i, j] = -torch.inf
    return layer.self_attn(
        x, position_embeddings=model.rotary_emb(x, torch.arange(size)[None]), attention_mask=mask
    )[0]


def feed_forward(layer, x):
    return x + layer.mlp(layer.post_attention_layernorm(x))


def unrolled(step, states, ids):
    """Three greedy steps, each of which reads all slots again.

    Gives logits over the target's vocabulary.
    """
    tokens, result = TEXT[1:], []
    for _ in range(3):
        state, logits = step(torch.tensor([tokens]), states)
        result.append(torch.zeros(48).index_copy(0, ids, logits[0, -1]))
        tokens, states = (
            [*tokens, int(ids[logits[0, -1].argmax()])],
            torch.cat([states, state[:, -1:]], 1),
        )
    return torch.stack(result)


def on_a_part(config, rope):
    """Returns the RoPE and the attention of a family that is Llama but for a partial RoPE."""
    sizes = {key: getattr(config, key) for key in SIZES if key != "rope_theta"}
    built = AutoConfig.for_model("stablelm", **sizes, rope_parameters=rope, initializer_range=0.2)
    model = AutoModel.from_config(built, attn_implementation="eager")
    return model.rotary_emb, model.layers[0].self_attn


def eagle3(taps=(2, 4, 5), prefix="midlayer.", model_type="llama", own_embedding=False, **keys):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": model_type,
        **SIZES,
        "draft_vocab_size": 20,
    } | keys
    model, width = stock(model_type, config), config["hidden_size"]
    (layer,), ids = model.layers, torch.randperm(48)[:20]  # not ascending
    if rope := keys.get("rope_parameters"):
        model.rotary_emb, layer.self_attn = on_a_part(model.config, rope)
    for name in "q_proj", "k_proj", "v_proj":
        outputs = getattr(layer.self_attn, name).out_features
        setattr(
            layer.self_attn,
            name,
            nn.Linear(2 * width, outputs, bias=keys.get("attention_bias", False)),
        )
    table = model.embed_tokens.weight if own_embedding else MODEL.model.embed_tokens.weight
    t = {prefix + name: x for name, x in layer.state_dict().items()}
    t |= {prefix + "hidden_norm.weight": torch.rand(width) + 0.5, "norm.weight": model.norm.weight}
    t |= {
        "fc.weight": torch.randn(width, 32 * len(taps)) / 9,
        "lm_head.weight": torch.randn(20, width),
        "embed_tokens.weight": table,
    }
    t |= {"d2t": ids - torch.arange(20), "t2d": torch.isin(torch.arange(48), ids)}

    def step(tokens, state):
        normed = norm(state, t[prefix + "hidden_norm.weight"])
        joined = torch.cat([layer.input_layernorm(table[tokens]), normed], -1)
        mixed = attention(model, layer, joined, window=keys.get("sliding_window"))
        state = feed_forward(layer, mixed + (normed if keys.get("norm_before_residual") else state))
        return state, model.norm(state) @ t["lm_head.weight"].T

    states = [STATES[i] for i in taps]
    if keys.get("use_aux_norm"):
        weights = {
            f"aux_norm_{level}.weight": torch.rand(32) + 0.5 for level in ("low", "mid", "high")
        }
        states = [
            norm(state, weight) for state, weight in zip(states, weights.values(), strict=True)
        ]
        t |= weights
    return config, t, unrolled(step, torch.cat(states, -1) @ t["fc.weight"].T, ids)


def eagle3_that_states_its_targets_depth():
    config, tensors, logits = eagle3()
    return config | {"num_hidden_layers": 8}, tensors, logits


def deepspec_eagle3():
    keys = {
        "architectures": ["Qwen3Eagle3Model"],
        "target_layer_ids": [0, 1, 3, 5, 6],
        "num_target_layers": 8,
    }
    return eagle3(
        (1, 2, 4, 6, 7),
        "layers.0.",
        "qwen3",
        head_dim=8,
        target_model_name_or_path="some/model",
        **keys,
    )


def speculators_eagle3():
    flat, tensors, logits = eagle3(
        (1, 3, 6), "layers.0.", "qwen3", True, norm_before_residual=True, head_dim=16
    )
    config = {
        "speculators_model_type": "eagle3",
        "draft_vocab_size": 20,
        "norm_before_residual": True,
    }
    config |= {"eagle_aux_hidden_state_layer_ids": [1, 3, 6], "target_hidden_size": None}
    config["transformer_layer_config"] = {
        key: flat[key] for key in (*SIZES, "model_type", "head_dim")
    }
    config["speculators_config"] = {"verifier": {"name_or_path": "some/model"}}
    return config, tensors | {"verifier_norm.weight": torch.ones(32)}, logits


def eagle(model_type="qwen2"):
    config = {"architectures": ["Qwen2ForCausalLM"], "model_type": model_type, **SIZES}
    model, fc = stock(model_type, config), nn.Linear(64, 32).requires_grad_(False)
    (layer,) = model.layers
    t = {
        f"layers.0.{name}": x
        for name, x in layer.state_dict().items()
        if not name.startswith("input_layernorm")
    }
    t |= {
        "fc.weight": fc.weight,
        "fc.bias": fc.bias,
        "embed_tokens.weight": MODEL.model.embed_tokens.weight.half(),
    }

    def step(tokens, state):
        x = fc(torch.cat([MODEL.model.embed_tokens(tokens), state], -1))
        state = feed_forward(layer, x + attention(model, layer, x))
        return state, MODEL.lm_head(state)

    t["layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    return config, t, unrolled(step, STATES[8], torch.arange(48))


def medusa(own_outputs=True):
    torch.manual_seed(3)
    t, logits, state = {}, [], STATES[8][0, -1]
    for h in range(3):
        weight, bias, rows = torch.randn(32, 32) / 6, torch.randn(32), torch.randn(48, 32)
        t |= {f"{h}.0.linear.weight": weight, f"{h}.0.linear.bias": bias} | (
            {f"{h}.1.weight": rows} if own_outputs else {}
        )
        logits.append(
            (rows if own_outputs else MODEL.lm_head.weight)
            @ (state + nn.functional.silu(weight @ state + bias))
        )
    config = {
        "base_model_name_or_path": "some/model",
        "medusa_num_heads": 2,
        "medusa_num_layers": 1,
    }
    return config, t, torch.stack(logits)


def convolve(z, u, tensors, name, side):
    """DFlash 2's, element by element, with two lags and groups of 8. `u` is the sublayer's normed
    input.
    """
    if f"{name}.base_kernel" not in tensors:
        return z
    base, predicted = (
        tensors[f"{name}.base_kernel"],
        (u[0] @ tensors[f"{name}.kernel_projection.weight"].T),
    )
    predicted, result = predicted.view(4, 2, 2, 4), torch.zeros_like(z)
    for i, j, c in itertools.product(range(4), range(2), range(32)):
        if i >= j:
            result[0, i, c] += (base[side, j, c] + predicted[i, side, j, c // 8]) * z[0, i - j, c]
    return result


def block(
    keys,
    taps=(1, 6),
    masks=((False, None), (False, None)),
    convolved=False,
    rows=MODEL.model.embed_tokens,
):
    """DFlash's body: its config, its tensors and the final states of its four slots.

    `masks` is (causal, window).
    """
    config = {
        "model_type": "qwen3",
        **SIZES,
        "num_hidden_layers": 2,
        "head_dim": 8,
        "block_size": 4,
    }
    config |= {"num_target_layers": 8, "auto_map": {"AutoModel": "dflash.DFlashDraftModel"}} | keys
    model = stock("qwen3", config)
    t = {name: x for name, x in model.state_dict().items() if name != "embed_tokens.weight"}
    t |= {"fc.weight": torch.randn(32, 64) / 8, "hidden_norm.weight": torch.rand(32) + 0.5}
    context = norm(
        torch.cat([STATES[i] for i in taps], -1) @ t["fc.weight"].T, t["hidden_norm.weight"]
    )
    x = rows(torch.tensor([[TEXT[-1], 6, 6, 6]]))
    for index, (layer, mask) in enumerate(zip(model.layers, masks, strict=True)):
        first, second = f"layers.{index}.attention_conv", f"layers.{index}.mlp_conv"
        for name in (first, second) if convolved else ():
            t |= {
                f"{name}.base_kernel": torch.rand(2, 2, 32),
                f"{name}.kernel_projection.weight": torch.randn(16, 32) / 9,
            }
        u = layer.input_layernorm(x)
        mixed = attention(
            model, layer, torch.cat([context, convolve(u, u, t, first, 0)], 1), *mask
        )[:, -4:]
        x = x + convolve(mixed, u, t, first, 1)
        u = layer.post_attention_layernorm(x)
        x = x + convolve(layer.mlp(convolve(u, u, t, second, 0)), u, t, second, 1)
    return config, t, model.norm(x)[0]


def dflash(inner=None, taps=(1, 6), masks=((False, None), (False, None)), **keys):
    inner = {"mask_token_id": 6, "target_layer_ids": [0, 5]} | (inner or {})
    scale, cap = inner.get("input_embedding_scale", 1), inner.get("final_logit_softcapping")
    keys = {"architectures": ["DFlashDraftModel"], "dflash_config": inner} | keys
    config, t, states = block(
        keys, taps, masks, rows=lambda ids: scale * MODEL.model.embed_tokens(ids)
    )
    logits = MODEL.lm_head(states[1:]) * inner.get("output_multiplier", 1)
    return config, t, cap * torch.tanh(logits / cap) if cap else logits


def in_speculators_layout(kind, flat, **keys):
    layer = {
        key: flat[key]
        for key in (*SIZES, "model_type", "head_dim", "layer_types", "sliding_window")
        if key in flat
    }
    config = {
        "speculators_model_type": kind,
        "transformer_layer_config": layer,
        "block_size": 4,
        "mask_token_id": 6,
    }
    return config | {"aux_hidden_state_layer_ids": [1, 6], "draft_vocab_size": 48} | keys


def speculators_dflash():
    flat, tensors, logits = dflash(
        masks=[(True, 5)] * 2, layer_types=[SLIDING] * 2, sliding_window=5
    )
    return in_speculators_layout("dflash", flat, sliding_window_non_causal=False), tensors, logits


def dspark(keys, rank=6, first_slot=0, ids=None):
    """Picks from left to right, each time with the bias from the token just picked."""
    config, t, states = block(keys)
    ids = torch.arange(48) if ids is None else ids
    t |= {
        "embed_tokens.weight": MODEL.model.embed_tokens.weight,
        "lm_head.weight": MODEL.lm_head.weight[ids],
    }
    w1, w2 = torch.randn(48, rank), torch.randn(len(ids), rank)
    if rank:
        t |= {"markov_head.markov_w1.weight": w1, "markov_head.markov_w2.weight": w2}
        t |= {
            "confidence_head.proj.weight": torch.randn(1, 32 + rank),
            "confidence_head.proj.bias": torch.randn(1),
        }
    previous, result = TEXT[-1], []
    for state in states[first_slot:]:
        logits = t["lm_head.weight"] @ state + w2 @ w1[previous]
        result.append(torch.zeros(48).index_copy(0, ids, logits))
        previous = ids[logits.argmax()]
    return config, t, torch.stack(result)


def speculators_dspark():
    ids = torch.randperm(48, generator=torch.Generator().manual_seed(0))[:20]  # not ascending
    flat, tensors, logits = dspark({}, first_slot=1, ids=ids)
    config = in_speculators_layout(
        "dspark", flat, draft_vocab_size=20, markov_rank=6, sample_from_anchor=False
    )
    return config, tensors | {"d2t": ids - torch.arange(20)}, logits


def dflash2():
    """Gives the selector's log-probabilities over each slot's five candidates, and
    -inf elsewhere.
    """
    inner = {
        "mask_token_id": 6,
        "target_layer_ids": [0, 5],
        "output_multiplier": 0.5,
        "final_logit_softcapping": 2.0,
    }
    inner |= {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 6, "selector_top_k": 5}
    keys = {"architectures": ["DFlash2DraftModel"], "dflash_config": inner, "is_causal": False}
    keys |= {"layer_types": [SLIDING] * 2, "sliding_window": 5}
    config, t, states = block(keys, masks=[(False, 5)] * 2, convolved=True)
    before, after, projection = torch.randn(48, 6), torch.randn(48, 6), torch.randn(6, 32) / 6
    t |= {
        "candidate_selector.predecessor_codebook": before,
        "candidate_selector.successor_codebook": after,
    }
    t["candidate_selector.hidden_projection.weight"] = projection
    previous, result = TEXT[-1], []
    for state in states[1:]:
        logits, scores = (
            2 * torch.tanh(0.5 * MODEL.lm_head(state) / 2),
            torch.full((48,), -torch.inf),
        )
        for token in logits.topk(5).indices:
            scores[token] = (
                logits[token] + (before[previous] * (projection @ state) * after[token]).sum()
            )
        result.append(scores.log_softmax(0))
        previous = scores.argmax()
    return config, t, torch.stack(result)


SLIDING, FULL = "sliding_attention", "full_attention"
MIXED = {"layer_types": [SLIDING, FULL], "sliding_window": 5}
DEEPSPEC = {"architectures": ["Qwen3DSparkModel"], "mask_token_id": 6, "target_layer_ids": [0, 5]}
SPECFORGE_DSPARK = {
    "architectures": ["DSparkDraftModel"],
    "dflash_config": {
        "mask_token_id": 6,
        "target_layer_ids": [0, 5],
        "projector_type": "dspark",
        "markov_rank": 6,
    },
}
SPECFORGE = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]},
}
PUBLISHED = {
    "EAGLE-3": (eagle3, "pytorch_model.bin"),
    "narrow EAGLE-3": (
        lambda: eagle3(own_embedding=True, hidden_size=16, target_hidden_size=32),
        "pytorch_model.bin",
    ),
    "SpecForge": (
        lambda: eagle3((1, 3, 7), rope_scaling={"type": "linear", "factor": 4.0}, **SPECFORGE),
        "model.safetensors",
    ),
    "EAGLE-3 for Vicuna": (eagle3_that_states_its_targets_depth, "pytorch_model.bin"),
    "SGLang's older norms": (lambda: eagle3(use_aux_norm=True), "model.safetensors"),
    "DeepSpec's EAGLE-3": (deepspec_eagle3, "model.safetensors"),
    "speculators": (speculators_eagle3, "model.safetensors"),
    "EAGLE": (eagle, "pytorch_model.bin"),
    "Medusa": (medusa, "medusa_lm_head.pt"),
    "Medusa on the target's rows": (lambda: medusa(False), "medusa_lm_head.safetensors"),
}
IN_SAFETENSORS = {
    "EAGLE-3 with a window": lambda: eagle3(layer_types=[SLIDING], sliding_window=2),
    "EAGLE-3 with partial RoPE": lambda: eagle3(
        rope_parameters={"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
    ),
    "EAGLE-3 with biases": lambda: eagle3(attention_bias=True),
    "EAGLE-3 on the last layer": lambda: eagle3(
        (4, 6, LAST_OUTPUT), eagle_config={"eagle_aux_hidden_state_layer_ids": [4, 6, 8]}
    ),
    "DFlash": dflash,
    "DFlash on the last layer": lambda: dflash({"target_layer_ids": [0, 7]}, taps=(1, LAST_OUTPUT)),
    "DFlash with biases": lambda: dflash(attention_bias=True),
    "DFlash on its default taps": lambda: dflash({"target_layer_ids": None}, taps=(2, 6)),
    "DFlash with scales": lambda: dflash(
        {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "final_logit_softcapping": 2.0}
    ),
    "causal DFlash": lambda: dflash({"causal": True}, masks=[(True, None)] * 2),
    "DFlash with a sliding layer": lambda: dflash(masks=[(True, 5), (False, None)], **MIXED),
    "DFlash, sliding both ways": lambda: dflash(
        masks=[(False, 5), (False, None)], is_causal=False, **MIXED
    ),
    "DFlash with use_swa": lambda: dflash(
        {"use_swa": True, "swa_window_size": 6}, masks=[(False, 6)] * 2
    ),
    "speculators' DFlash": speculators_dflash,
    "DeepSpec's DFlash": lambda: dspark(DEEPSPEC | {"markov_rank": 0}, rank=0),
    "DeepSpec's DSpark": lambda: dspark(
        DEEPSPEC | {"markov_rank": 6, "markov_head_type": "vanilla"}
    ),
    "SpecForge's DSpark": lambda: dspark(SPECFORGE_DSPARK),
    "speculators' DSpark": speculators_dspark,
    "DFlash 2": dflash2,
}
PUBLISHED |= {name: (build, "model.safetensors") for name, build in IN_SAFETENSORS.items()}


def publish(folder, name, change=lambda config, tensors: None):
    """Returns the logits that the head should give."""
    build, file = PUBLISHED[name]
    with torch.no_grad():
        config, tensors, logits = json.loads(json.dumps((made := build())[0])), *made[1:]
    tensors = {key: x.clone() for key, x in tensors.items()}
    change(config, tensors)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "dflash.py").write_text("raise SystemExit('the code of a checkpoint was run')")
    (save_file if file.endswith("safetensors") else torch.save)(tensors, folder / file)
    return logits
