"""Makes and loads heads in speculators' own environment, and records their logits."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from speculators import SpeculatorModel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

ROOT = 12
DEPTH = 3


def make(work: Path, name: str) -> None:
    _, kind, family = name.split("-")
    sizes = {
        "vocab_size": 48,
        "hidden_size": 32,
        "intermediate_size": 40,
        "head_dim": 16,
        "num_hidden_layers": 2,
    }
    layer = AutoConfig.for_model(family, num_attention_heads=4, num_key_value_heads=2, **sizes)
    ids = torch.randperm(48)[:20].sort().values
    maps = {"d2t": ids - torch.arange(20), "t2d": torch.isin(torch.arange(48), ids)}
    settings = {
        "draft_vocab_size": 20,
        "target_layer_ids": [1, 3, 6],
        "verifier_name_or_path": str(work / "target"),
    }
    settings |= {"norm_before_residual": True, "ttt_steps": 3, "block_size": 4, "mask_token_id": 9}
    model = SpeculatorModel.registry[kind].from_training_args(
        layer, **maps, **settings, draft_attn_impl="eager"
    )
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(work / name)


def load(folder: Path) -> tuple[Any, list[str]]:
    """Loads a head with speculators, and again with transformers for its report on the tensors."""
    config = SpeculatorModel.config_class.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(folder, config=config)
    plain = PreTrainedModel.from_pretrained.__func__
    _, report = plain(type(model), folder, config=config, output_loading_info=True)
    return model, sorted(
        str(key)
        for kind in ("missing", "unexpected", "mismatched")
        for key in report[f"{kind}_keys"]
    )


def walk(
    model: Any, hidden: torch.Tensor, logits: torch.Tensor, previous: torch.Tensor
) -> torch.Tensor:
    """Returns a block's scores from left to right, each given the token picked before it."""
    rows = []
    for state, row in zip(hidden, logits, strict=True):
        if model.config.speculators_model_type == "dspark":
            bias = model.markov_head.block_bias(
                prev_token_ids=previous.view(1, 1), hidden_states=state.view(1, 1, -1)
            )
            row = row + bias[0, 0]
        if model.config.speculators_model_type == "dflash2":
            candidates, scores = model.candidate_selector.select(row, state, previous)
            row = torch.full_like(row, -torch.inf).scatter(0, candidates, scores)
        rows.append(row)
        previous = row.argmax() + (0 if model.d2t is None else model.d2t[row.argmax()])
    return torch.stack(rows)


def draft(model: Any, target: Any, text: list[int]) -> torch.Tensor:
    """Returns scores [depth, draft vocabulary] for the greedy chain behind `text[ROOT]`.

    They come from the forward that speculators trains with.
    """
    states = target(torch.tensor([text]), output_hidden_states=True).hidden_states
    ids = torch.tensor([text])
    outputs = []
    taps = torch.cat([states[i] for i in model.target_layer_ids], -1)
    documents = torch.zeros_like(ids)
    model.lm_head.register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))
    if model.config.speculators_model_type != "eagle3":
        anchor = torch.arange(len(text))[None] == ROOT
        hidden = model._backbone_forward(taps, ids, anchor, states[-1], documents, max_anchors=1)[
            0
        ][0]
        first = 0 if model.config.sample_from_anchor else 1
        return walk(model, hidden[first:], outputs[0][first:], ids[0, ROOT])
    for depth in range(DEPTH):  # it feeds on the text, so the text is made to follow the draft
        model(taps[:, :-1], ids[:, 1:], documents[:, 1:], ttt_steps=DEPTH)
        best = outputs[depth - DEPTH][ROOT - 1].argmax()
        ids[0, ROOT + 1 + depth] = best + (0 if model.d2t is None else model.d2t[best])
    return torch.stack(outputs[-DEPTH:])[:, ROOT - 1]


if __name__ == "__main__":
    work = Path(sys.argv[1])
    reports = {}
    logits = {}
    job = json.loads((work / "job.json").read_text())
    target = AutoModelForCausalLM.from_pretrained(work / "target")
    torch.manual_seed(0)
    for name in job["make"]:
        make(work, name)
    for name in job["load"] + job["make"]:
        model, faults = load(work / name)
        with torch.no_grad():
            reports[name] = {"faults": faults, "root": ROOT}
            logits[name] = draft(model, target, job["text"]).contiguous()
    (work / "reports.json").write_text(json.dumps(reports))
    save_file(logits, work / "logits")
