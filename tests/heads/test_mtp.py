"""The mtp kind against transformers' own MTP layers, and on every family."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file
from transformers import modeling_layers

import tiny
from drafthead import DraftheadError
from drafthead.heads.checkpoint import load_head, native_head, save_head
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.inference.spec_decode import shortlist
from drafthead.inference.spec_decode.cpp_heads import CppStep
from drafthead.targets.backends.select import logit_error
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.loading.mapped import MappedTarget
from drafthead.targets.loading.pretrained import load_target
from drafthead.training.data.collate import collate
from drafthead.training.data.store import Example
from drafthead.training.objective.unroll import unroll

TEXT = torch.tensor([7, 3, 9, 14, 2, 30, 21, 5, 11, 40])
OWN_NAMES = {
    "deepseek_v3": (
        "model.layers.61.",
        "model.layers.61.",
        "enorm",
        "hnorm",
        "eh_proj",
        "shared_head.norm",
    ),
    "qwen3_5": (
        "mtp.layers.0.",
        "mtp.",
        "pre_fc_norm_embedding",
        "pre_fc_norm_hidden",
        "fc",
        "norm",
    ),
}


def oracle_layer(model, seed=2):
    decoder = model.model
    torch.manual_seed(seed)
    layer = modeling_layers.MtpLayer(
        model.config, type(decoder.layers[-1]), type(decoder.norm), len(decoder.layers) - 1
    )
    for weight in layer.parameters():
        weight.data.normal_(0, 0.2 if weight.ndim > 1 else 1)
    return layer.eval()


def oracle_logits(model, layers):
    """As DeepSeek-V3 trains: module k reads module k - 1's states, and the tokens k + 1
    places on.
    """
    state, logits = model.model(TEXT[None, :-1]).last_hidden_state, []
    for k, layer in enumerate(layers):
        tokens = TEXT[None, k + 1 : -1]
        positions, size = torch.arange(k, k + tokens.shape[1])[None], tokens.shape[1]
        mask = torch.full((1, 1, size, size), -torch.inf).triu(1)
        rotary = model.model.rotary_emb(
            state,
            positions.expand(3, -1, -1) if "qwen3_5" in model.config.model_type else positions,
        )
        state = layer(
            model.model.embed_tokens(tokens), state[:, :size], rotary, mask, positions, None
        )
        logits.append(model.lm_head(state)[0])
    return logits


def our_logits(head, target, depth):
    states = target.model.model(TEXT[None, :-1]).last_hidden_state[0]
    example = Example(TEXT, 1, torch.zeros(9, 1), torch.zeros(9, 1), states)
    return [level.logits for level in unroll(head, collate([example], target), depth)]


@torch.no_grad()
@pytest.mark.parametrize("family", ["yarn", "qwen3", "deepseek_v3"])
def test_a_module_for_each_depth_equals_transformers(family):
    model = tiny.make_model(family)
    head = tiny.random_head(model, "mtp", 48, modules=3, zero_first_embedding=False)
    layers = [oracle_layer(model, seed) for seed in range(3)]
    for ours, theirs in zip(head.layers, layers, strict=True):
        block = ours.block.model
        parts = {"enorm": ours.enorm, "hnorm": ours.hnorm, "eh_proj": ours.eh_proj}
        for name, part in (parts | {"mtp_block": block.layers[0], "post_norm": block.norm}).items():
            part.load_state_dict(getattr(theirs, name).state_dict())
    torch.testing.assert_close(
        our_logits(head, load_target(model), 3), oracle_logits(model, layers), atol=1e-4, rtol=1e-4
    )


def ship(family, model, folder):
    """A checkpoint with MTP weights in its family's own layout, its model, and the layer that they
    came from.
    """
    if family != "deepseek_v3" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("older releases cannot read this layout")
    folder, layer = tiny.save(model, folder), oracle_layer(model)
    block, prefix, *names = OWN_NAMES[family.removesuffix("_moe")]
    tensors = {name: x.clone() for name, x in load_file(f"{folder}/model.safetensors").items()}
    for name, part in zip(
        names, (layer.enorm, layer.hnorm, layer.eh_proj, layer.post_norm), strict=True
    ):
        tensors[f"{prefix}{name}.weight"] = part.weight.detach()
    for name, x in layer.mtp_block.state_dict().items():
        if ".experts." not in name:
            tensors[block + name] = x
            continue
        parts = ["down_proj"] if "down" in name else ["gate_proj", "up_proj"]
        for expert, matrix in enumerate(x):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{block}mlp.experts.{expert}.{part}.weight"] = rows.clone()
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    return folder, model, layer


@pytest.fixture(params=OWN_NAMES)
def shipping(request, tmp_path):
    # transformers looks for DeepSeek's module behind layer 60 only.
    depth = {"num_hidden_layers": 61} if request.param == "deepseek_v3" else {}
    return ship(request.param, tiny.make_model(request.param, **depth), tmp_path / "model")


@pytest.mark.parametrize(
    ("family", "quantize"), [("qwen3_5", "int8"), ("qwen3_5_moe", "int8"), ("qwen3_5_moe", None)]
)
def test_a_mapped_targets_module_is_found_and_drafts_in_the_kernel_on_its_lm_head(
    family, quantize, tmp_path, monkeypatch
):
    folder, model, layer = ship(family, tiny.quantizable_model(family), tmp_path)
    monkeypatch.setattr(MappedTarget, "as_hf", None)
    for _ in "first start", "second start":
        core = load_core("auto", folder, device="cpu", quantize=quantize, tree_nodes=6)
        assert "drafts from the head target-mtp and prompt lookup" in core.summary
    target, drafter = core.target, core.drafter
    assert isinstance(drafter.step, CppStep) and drafter.step._format == "int8"
    assert (drafter.step._lm_head is core.backend.lm_head) == bool(quantize)
    assert not native_head(target, 48).frozen(target).output_rows.numel()
    with torch.no_grad():
        sequence = KVSequence.alone(16)
        drafter.prefill(sequence, TEXT[:-1].tolist(), model.model(TEXT[None, :-2])[0])
        logits = drafter.begin(HostBatch([sequence]), TEXT[-2:-1]).logits
        assert logit_error(logits[0, 0], oracle_logits(model, [layer])[0][-1]) < 0.05
    prompts = tiny.random_prompts(3)
    plain = Engine(core.without_drafter()).generate(prompts, 8)
    assert tiny.ids(Engine(core).generate(prompts, 8)) == tiny.ids(plain)


def test_common_tokens_are_drafted_from_a_shortlist_until_a_text_leaves_it(tmp_path, monkeypatch):
    monkeypatch.setattr(shortlist, "_FIRST", 100)
    monkeypatch.setattr(shortlist, "_LAST", 4)
    folder, *_ = ship("qwen3_5", tiny.quantizable_model("qwen3_5", vocab_size=300), tmp_path)
    core = load_core("target-mtp", folder, device="cpu", quantize="int8", tree_nodes=6)
    drafter, listed = core.drafter, [*range(100), *range(296, 300)]
    states = torch.randn(1, 40, 32, generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def logits(text):
        sequence = KVSequence.alone(48)
        drafter.prefill(sequence, text, states)
        return drafter.begin(HostBatch([sequence]), torch.tensor(text[-1:])).logits[0, 0]

    common = [*range(39), 200, 299]
    short = logits(common)
    assert drafter.vocab_ids == drafter.vocab.tolist() == listed
    assert len(logits(list(range(150, 191)))) == len(drafter.vocab_ids) == 300
    drafter._most_missed = 0
    assert logit_error(short, logits(common)[listed]) < 0.02
    drafter._most_missed = 0.2  # which these answers pass on their way
    for settings in {}, {"temperature": 1.0, "seed": 1, "repetition_penalty": 1.2}:
        plain = Engine(core.without_drafter()).generate([[1, 2], [3]], 30, **settings)
        assert tiny.ids(Engine(core).generate([[1, 2], [3]], 30, **settings)) == tiny.ids(plain)
        assert len(drafter.vocab) == 300


def test_auto_goes_on_with_lookup_if_the_module_is_damaged(tmp_path):
    folder, *_ = ship("qwen3_5", tiny.make_model("qwen3_5"), tmp_path)
    tensors = {name: x.clone() for name, x in load_file(f"{folder}/model.safetensors").items()}
    del tensors["mtp.fc.weight"]
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    summary = Engine.from_pretrained("auto", folder, device="cpu").summary
    assert "drafts from prompt lookup" in summary and "without its MTP module" in summary


def test_weights_that_ship_with_the_target_are_used_as_they_are_or_fine_tuned(
    shipping, tmp_path, cli
):
    folder, model, layer = shipping
    target = load_target(folder, device="cpu")
    with torch.no_grad():
        ours = our_logits(native_head(target, 48).bind(target), target, 1)
        torch.testing.assert_close(ours, oracle_logits(model, [layer]), atol=1e-3, rtol=1e-3)
    engine = Engine.from_pretrained("target-mtp", folder, device="cpu")
    assert tiny.ids(engine.generate([[1, 2]], 5)) == [tiny.reference(model, [1, 2], 5)]

    keys = (
        "head.init=target-mtp train.max_steps=1 data.max_new_tokens=3 data.held_out=1 data.tokens=8"
    )
    assert (
        cli("train", "--cpu", "--target", folder, "--out", tmp_path / "head", *keys.split())[0] == 0
    )
    moved = (
        (load_head(tmp_path / "head").head.layers[0].eh_proj.weight - layer.eh_proj.weight)
        .abs()
        .max()
    )
    assert 0 < moved < 0.02


def in_block_fp8(tensors, rows, columns):
    """Quantized block by block. Also returns the values that the file stands for."""
    stored, rounded = dict(tensors), dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        matrix = tensors[name]
        stored[name] = torch.empty_like(matrix, dtype=torch.float8_e4m3fn)
        rounded[name] = torch.empty_like(matrix)
        scales = torch.empty(-(-len(matrix) // rows), -(-matrix.shape[1] // columns))
        for i, j in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
            block = slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
            scales[i, j] = matrix[block].abs().max() / 448
            stored[name][block] = (matrix[block] / scales[i, j]).to(torch.float8_e4m3fn)
            rounded[name][block] = stored[name][block].float() * scales[i, j]
        stored[name + "_scale_inv"] = scales
    return stored, rounded


def test_a_module_in_block_fp8_is_read_and_other_quantization_is_refused_before_any_weights(
    shipping,
):
    folder, model, _ = shipping
    target, weights, config = (
        load_target(model),
        Path(folder, "model.safetensors"),
        Path(folder, "config.json"),
    )
    tensors = {
        name: x.clone()
        for name, x in load_file(weights).items()
        if "mtp." in name or ".61." in name
    }
    stored, rounded = in_block_fp8(tensors, 12, 20)
    save_file(rounded, weights)
    expected = load_head(folder).bind(target).state_dict()

    def quantized(**settings):
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"quantization_config": settings})
        )

    save_file(stored, weights)
    quantized(quant_method="fp8", weight_block_size=[12, 20])
    torch.testing.assert_close(
        load_head(folder).bind(target).state_dict(), expected, atol=0, rtol=0
    )
    weights.unlink()
    quantized(quant_method="awq")
    with pytest.raises(DraftheadError, match="quantized with awq"):
        load_head(folder)


@torch.no_grad()
def test_experts_that_are_stored_stacked_are_read(tmp_path):
    model = tiny.make_model("qwen3_next")
    layer = oracle_layer(model)
    tensors = {f"mtp.layers.0.{name}": x for name, x in layer.mtp_block.state_dict().items()}
    parts = layer.enorm, layer.hnorm, layer.eh_proj, layer.post_norm
    tensors |= {
        f"mtp.{name}.weight": part.weight
        for name, part in zip(OWN_NAMES["qwen3_5"][2:], parts, strict=True)
    }
    assert tensors["mtp.layers.0.mlp.experts.gate_up_proj"].ndim == 3
    model.config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    target = load_target(model)
    ours = our_logits(load_head(tmp_path).bind(target), target, 1)
    torch.testing.assert_close(ours, oracle_logits(model, [layer]), atol=1e-3, rtol=1e-3)


def test_a_target_without_mtp_weights_says_so(toy_model):
    with pytest.raises(DraftheadError, match=r"found no MTP weights(?!.*_Declared)"):
        Engine.from_pretrained("target-mtp", toy_model)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_layer_is_the_familys_own_where_that_can_serve(family, tmp_path):
    model = tiny.make_model(family)
    head = tiny.random_head(model, "mtp")
    foreign = "gpt2 opt gemma2 gpt_oss longrope mamba2 mpt bloom falcon_alibi gpt_neo"
    is_foreign = family in foreign.split() or family.startswith("gemma4")
    assert head.config.block["model_type"] == ("llama" if is_foreign else model.config.model_type)
    save_head(head, tmp_path, {})
    assert tiny.ids(Engine.from_pretrained(tmp_path, model).generate([[1, 2]], 6)) == [
        tiny.reference(model, [1, 2], 6)
    ]
