"""Export and import again, refusals, and the command.

`make interop` holds the same files to real engines.
"""

import json
import shlex
import warnings
from types import SimpleNamespace

import gguf
import huggingface_hub
import pytest
import torch
from drafts import Chains, noisy_head
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, modeling_layers

import tiny
from drafthead import DraftheadError
from drafthead.cli.export import _FORMATS
from drafthead.heads.checkpoint import StoredHead, load_head, save_head
from drafthead.heads.formats import ENGINES, check_engine
from drafthead.heads.formats.export.write import export
from drafthead.heads.formats.layouts import eagle3
from drafthead.heads.kinds import new_head
from drafthead.targets.loading.pretrained import load_target

TEXT = [7, 3, 9, 14, 2, 30, 21, 5, 11, 40]
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
LLAMA3 |= {"original_max_position_embeddings": 32}

MIXED = {"sliding_window": 5, "full_attention_layers": [1]}
SELECTOR = {"vocab": 48, "selector_rank": 6, "selector_top_k": 5}

# name: (kind, settings, every engine that must take it)
HEADS = {
    "eagle3": ("eagle3", {}, "vllm sglang llama.cpp speculators"),
    "original eagle3": (
        "eagle3",
        {"tap_norm": "none", "own_outputs": 1},
        "vllm sglang llama.cpp speculators eagle",
    ),
    "other taps": (
        "eagle3",
        {"tap_norm": "none", "taps": (1, 2, 7)},
        "vllm sglang llama.cpp speculators",
    ),
    "eagle3.1": (
        "eagle3",
        {"tap_norm": "each", "norm_output": True, "num_layers": 2, "taps": (1, 2, 4, 7)},
        "vllm sglang speculators",
    ),
    "normed residual": (
        "eagle3",
        {"norm_before_residual": True, "vocab": 48},
        "vllm llama.cpp speculators",
    ),
    "scaled rope": (
        "eagle3",
        {"tap_norm": "none", "rope": LLAMA3},
        "vllm sglang llama.cpp speculators",
    ),
    "narrow": ("eagle3", {"own_embedding": 16, "own_outputs": 1}, "vllm sglang llama.cpp"),
    "final tap": ("eagle3", {"taps": (1, 2, 8)}, ""),
    "tap before the final norm": ("eagle3", {"taps": (1, 2, 9)}, "vllm"),
    "eagle": ("eagle", {"vocab": 48}, "vllm sglang eagle"),
    "reduced eagle": ("eagle", {}, "sglang"),
    "biased eagle": ("eagle", {"vocab": 48, "fc_bias": True}, "sglang eagle"),
    "medusa": ("medusa", {"vocab": 48}, "vllm medusa"),
    "original medusa": ("medusa", {"vocab": 48, "own_outputs": 3}, "vllm medusa"),
    "deep reduced medusa": ("medusa", {"num_layers": 2}, "vllm"),
    "mtp": ("mtp", {"vocab": 48}, "vllm"),
    "mtp for each depth": ("mtp", {"vocab": 48, "modules": 2}, ""),
    "dflash": ("dflash", {"vocab": 48, "rope": tiny.YARN}, "vllm sglang llama.cpp speculators"),
    "reduced dflash": ("dflash", {}, "vllm llama.cpp speculators"),
    "dflash with an embedding": ("dflash", {"vocab": 48, "own_embedding": 32}, "vllm llama.cpp"),
    "dflash with a bias": ("dflash", {"previous_token_rank": 4}, "vllm llama.cpp speculators"),
    "eagle3 with a window": ("eagle3", {"sliding_window": 3}, "vllm sglang speculators"),
    "eagle3 with two masks": ("eagle3", {"num_layers": 2} | MIXED, "vllm speculators"),
    "eagle with a window": ("eagle", {"vocab": 48, "sliding_window": 3}, ""),
    "dflash with two windows": (
        "dflash",
        {"vocab": 48} | MIXED,
        "vllm sglang llama.cpp speculators",
    ),
    "causal sliding dflash": (
        "dflash",
        {"sliding_window": 5, "causal_layers": "sliding"},
        "vllm llama.cpp speculators",
    ),
    "causal dflash": ("dflash", {"vocab": 48, "causal_layers": "all"}, "vllm sglang llama.cpp"),
    "partly causal dflash": (
        "dflash",
        {"vocab": 48, "causal_layers": "sliding"} | MIXED,
        "vllm sglang",
    ),
    "dspark": ("dspark", {"vocab": 48, "markov_rank": 4}, "vllm sglang llama.cpp speculators"),
    "reduced dspark": (
        "dspark",
        {"markov_rank": 4, "confidence": "state"},
        "vllm llama.cpp speculators",
    ),
    "dspark at rank 0": ("dspark", {"markov_rank": 0}, ""),
    "dflash2": ("dflash2", SELECTOR, "vllm sglang llama.cpp speculators"),
    "dflash2 with scales": (
        "dflash2",
        SELECTOR | {"embedding_scale": 2.0, "logit_softcap": 3.0},
        "vllm llama.cpp",
    ),
    "dflash2 with many candidates": (
        "dflash2",
        SELECTOR | {"selector_top_k": 6},
        "vllm sglang speculators",
    ),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = tiny.make_model(num_hidden_layers=8)
    return load_target(
        tiny.save(model, tmp_path_factory.mktemp("model"), tiny.word_tokenizer(48)), device="cpu"
    )


def assert_same_drafts(head, copy, target):
    ours, theirs = Chains(head, target, TEXT), Chains(copy, target, TEXT)
    for root in 1, 4, 9:
        torch.testing.assert_close(theirs.at(root, 3), ours.at(root, 3), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:vLLM dropped Medusa")
@pytest.mark.parametrize("name", HEADS)
def test_each_engine_gets_the_same_drafts_or_is_refused_with_the_alternatives(
    name, target, tmp_path
):
    kind, settings, allowed = HEADS[name]
    head = noisy_head(target, kind, **settings)
    for engine in ENGINES:
        out = tmp_path / engine
        if engine in allowed.split():
            export(StoredHead(name, head, {"step": 1}), target, engine, out)
            stored = load_head(out)
            assert (stored.target_name, stored.provenance) == (target.name, {"step": 1})
            assert_same_drafts(head, copy := stored.bind(target), target)
            assert (copy.config.own_outputs, copy.config.own_embedding) == (
                head.config.own_outputs,
                head.config.own_embedding,
            )
        else:
            with pytest.raises(
                DraftheadError, match=f"runs in: {', '.join(['drafthead', *allowed.split()])}[.]$"
            ):
                export(StoredHead(name, head, {}), target, engine, out)
            assert not out.exists()


def test_llama_cpp_s_confidence_has_zeros_for_the_markov_row_that_ours_does_not_read(
    target, tmp_path
):
    head = noisy_head(target, "dspark", markov_rank=4, confidence="state")
    export(StoredHead("", head, {}), target, "llama.cpp", tmp_path, torch.float32)
    tensors = {x.name: x.data for x in gguf.GGUFReader(tmp_path / "head.gguf").tensors}
    assert tensors["conf_proj.weight"].tolist() == [
        [*head.confidence.weight[0].tolist(), 0, 0, 0, 0]
    ]


def test_a_refusal_names_the_key_that_mends_it(target):
    with pytest.raises(
        DraftheadError, match=r"normed state for its next step; train with head.norm_output=false"
    ):
        check_engine(noisy_head(target, "eagle3", norm_output=True).config, "llama.cpp", target)
    with pytest.raises(DraftheadError, match="Did you mean vllm"):
        check_engine(noisy_head(target, "eagle3").config, "vlm", target)
    assert list(ENGINES) == _FORMATS


@pytest.mark.parametrize(
    ("family", "kind", "engine", "message"),
    [
        ("qwen2", "eagle3", "llama.cpp", "states of a qwen2 model"),
        ("gemma3", "eagle", "vllm", "scales its embedding"),
        ("gemma3", "eagle3", "vllm", "states of a gemma3_text model"),
        ("gemma2", "eagle3", "sglang", "states of a gemma2 model"),
        ("mixtral", "eagle3", "sglang", "states of a mixtral model"),
        (
            "mixtral",
            "dflash",
            "speculators",
            "vllm cannot hand it the hidden states of a mixtral model",
        ),
        ("granite", "eagle", "sglang", "states of a granite model"),
        ("gpt2", "eagle", "vllm", "states of a gpt2 model"),
        ("qwen2", "dflash", "sglang", "states of a qwen2 model"),
        ("qwen3_5", "mtp", "llama.cpp", "convert_hf_to_gguf.py --mtp"),
        ("qwen3", "mtp", "vllm", "not for qwen3"),
        ("deepseek_v3", "mtp", "transformers", r"does not look .* model.layers.4"),
        ("deepseek_v3", "mtp", "vllm", "zero_first_embedding=true"),
    ],
)
def test_the_targets_family_matters(family, kind, engine, message):
    target = load_target(tiny.make_model(family))
    with pytest.raises(DraftheadError, match=message):
        check_engine(new_head(kind, target, 48).config, engine, target)


def test_a_command_is_printed_only_for_an_engine_that_can_tap_the_target(tmp_path, cli):
    model = tiny.save(tiny.make_model("gemma3", num_hidden_layers=4), tmp_path / "model")
    status, _, error = cli(
        "train", "--cpu", "--target", model, "engine=vllm", "--out", tmp_path / "run"
    )
    assert status == 1 and "gemma3_text" in error and "runs in: drafthead, sglang" in error
    assert not list(tmp_path.glob("run/**/*.safetensors"))
    save_head(noisy_head(load_target(model), "eagle3"), tmp_path / "head", {})
    words = "export", tmp_path / "head", "--out", tmp_path / "out", "--format"
    assert "vllm" not in cli(*words, "sglang")[1]
    assert cli(*words, "vllm")[0] == 1
    assert cli(*words, "vllm", "--any-family")[1].startswith("vllm serve")


def test_medusa_for_vllm_comes_with_a_warning(target):
    with pytest.warns(UserWarning, match="0.32 or older"):
        check_engine(new_head("medusa", target, 48).config, "vllm", target)


def test_sglang_reads_our_taps_from_a_deepseek_target_or_the_head_is_refused(tmp_path):
    target = load_target(tiny.make_model("deepseek_v3", num_hidden_layers=8))
    for taps in (2, 4, 5), (3, 5, 7):
        export(
            StoredHead("", noisy_head(target, "eagle3", taps=taps), {}), target, "sglang", tmp_path
        )
        ids = json.loads((tmp_path / "config.json").read_text())["eagle_config"][
            "eagle_aux_hidden_state_layer_ids"
        ]
        captured = [index + 1 for index in ids] if ids[0] == 1 else ids
        assert tuple(captured) == taps
    with pytest.raises(
        DraftheadError, match=r"(?s)first tap of 1.*runs in: drafthead, vllm, speculators"
    ):
        check_engine(noisy_head(target, "eagle3", taps=(1, 4, 6)).config, "sglang", target)


def test_one_folder_spells_taps_and_rope_for_every_reader(target, tmp_path):
    head = noisy_head(target, "eagle3", tap_norm="none")
    assert list(export(StoredHead("", head, {}), target, "sglang", tmp_path)) == [
        "sglang",
        "vllm",
        "eagle",
    ]
    config, tensors = (
        json.loads((tmp_path / "config.json").read_text()),
        load_file(tmp_path / "model.safetensors"),
    )
    assert config["eagle_aux_hidden_state_layer_ids"] == [2, 4, 5]
    assert config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [1, 3, 4]
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 10000
    assert config["tie_word_embeddings"] is config["norm_before_residual"] is False
    assert (
        (tensors["d2t"] + torch.arange(24)).tolist()
        == head.vocab.tolist()
        == tensors["t2d"].nonzero()[:, 0].tolist()
    )
    assert torch.equal(tensors["lm_head.weight"], target.output_weight[head.vocab])


@pytest.mark.parametrize(
    ("family", "engine", "zeroed"),
    [
        ("deepseek_v3", "vllm", True),
        ("deepseek_v3", "sglang", False),
        ("glm4_moe_lite", "vllm", True),
        ("qwen3_next", "vllm", False),
        ("qwen2", "vllm", True),
    ],
)
def test_mtp_comes_back_from_its_familys_layout(family, engine, zeroed, tmp_path, monkeypatch):
    monkeypatch.setitem(
        tiny.FAMILIES, "glm4_moe_lite", ("glm4_moe_lite", *tiny.FAMILIES["deepseek_v3"][1:])
    )
    target = load_target(tiny.save(tiny.make_model(family), tmp_path / "model"), device="cpu")
    export(
        StoredHead("", noisy_head(target, "mtp", 48), {}),
        target,
        engine,
        tmp_path / "out",
        adapt=True,
    )
    expected = noisy_head(target, "mtp", 48, zero_first_embedding=zeroed)
    assert_same_drafts(expected, load_head(tmp_path / "out").bind(target), target)


@pytest.mark.parametrize(("family", "layers"), [("deepseek_v3", 61), ("qwen3_5", 4)])
def test_transformers_drafts_from_an_mtp_export_as_we_do(family, layers, tmp_path, monkeypatch):
    if family == "qwen3_5" and not hasattr(modeling_layers, "MtpLayerHC"):
        pytest.skip("older releases cannot read this layout")
    # transformers looks for DeepSeek's module behind layer 60 only.
    dense = {"first_k_dense_replace": 60} if family == "deepseek_v3" else {}
    model = tiny.make_model(family, num_hidden_layers=layers, **dense)
    first = load_target(tiny.save(model, tmp_path / "model"), device="cpu")
    export(
        StoredHead("", noisy_head(first, "mtp", 48), {}), first, "transformers", tmp_path / "first"
    )
    # The second export has to replace the module that its target now has.
    target = load_target(tmp_path / "first", device="cpu")
    head = noisy_head(target, "mtp", 48, seed=1)
    out = tmp_path / "second"
    assert "sglang" in export(StoredHead("", head, {}), target, "transformers", out)
    assert load_head(out).target_name == str(out)
    assert_same_drafts(head, load_head(out).bind(target), target)

    theirs, forward = [], modeling_layers.MtpModel.forward
    monkeypatch.setattr(
        modeling_layers.MtpModel,
        "forward",
        lambda *a, **k: theirs.append(forward(*a, **k)) or theirs[-1],
    )
    answer = tiny.reference(AutoModelForCausalLM.from_pretrained(out), TEXT, 5, use_mtp=True)
    assert answer == tiny.reference(model, TEXT, 5)
    chains, root = Chains(head, target, TEXT + answer), len(TEXT)
    assert len(theirs) >= 2
    for _, logits, _ in theirs:
        (drafted,), ours = chains.at(root, 1)
        torch.testing.assert_close(logits[0], ours, atol=1e-3, rtol=1e-3)
        root += 1 + ((TEXT + answer)[root + 1 : root + 2] == [drafted])


@pytest.fixture
def folder(target, tmp_path):
    recipe = {"target": target.name, "data.source": "```\n# <b>\x1b.jsonl", "train.loss": "tv"}
    provenance = {"recipe": recipe, "held_out_tau": 2.345, "tokens": 777}
    save_head(noisy_head(target, "eagle3"), tmp_path / "head", provenance, torch.float16)
    return tmp_path / "head"


def test_eagle_ships_a_zero_bias_without_the_key_that_engines_take_for_the_attentions(
    target, tmp_path
):
    export(StoredHead("", noisy_head(target, "eagle", 48), {}), target, "vllm", tmp_path)
    assert "bias" not in json.loads((tmp_path / "config.json").read_text())
    assert torch.equal(
        load_file(tmp_path / "model.safetensors")["fc.bias"].float(), torch.zeros(32)
    )


def test_the_command_prints_launch_commands_and_writes_a_card(folder, target, tmp_path, cli):
    status, printed, _ = cli(
        "export", folder, "--format", "vllm", "--out", out := tmp_path / "my export"
    )
    vllm, sglang = map(shlex.split, printed.splitlines())
    assert (status, vllm[:4]) == (0, ["vllm", "serve", target.name, "--speculative-config"])
    assert json.loads(vllm[4]) == {
        "method": "eagle3",
        "model": str(out),
        "num_speculative_tokens": 3,
    }
    assert sglang[sglang.index("--speculative-draft-model-path") + 1] == str(out)
    assert load_file(out / "model.safetensors")["fc.weight"].dtype == torch.float16
    card = (out / "README.md").read_text()
    assert all(fact in card for fact in ("2.35", "tokens: 777", "train.loss: tv", "vllm serve"))
    assert str(tmp_path.parent) not in card and "\x1b" not in card
    assert all(
        line.startswith("    ") for line in card.splitlines() if "<b>" in line or "```" in line
    )


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrower_type_only_rounds(engine, dtype, folder, target, tmp_path, cli):
    assert (
        cli("export", folder, "--format", engine, "--dtype", dtype, "--out", tmp_path / "out")[0]
        == 0
    )
    source, copy = (
        load_head(folder).head.fc.weight,
        load_head(tmp_path / "out").bind(target).fc.weight,
    )
    assert torch.equal(copy, source.to(getattr(torch, dtype)).float())


def test_adapting_is_asked_for_and_keeps_the_logits_of_the_draft_vocabulary(target, tmp_path, cli):
    save_head(head := noisy_head(target, "eagle"), tmp_path / "head", {})
    words = "export", tmp_path / "head", "--format", "vllm", "--out", tmp_path / "out"
    status, _, error = cli(*words)
    assert status == 1 and "--adapt" in error and "head.draft_vocab_size=48" in error
    assert cli(*words, "--adapt")[0] == 0
    whole = Chains(load_head(tmp_path / "out").bind(target), target, TEXT).at(5, 1)[1]
    torch.testing.assert_close(whole[:, head.vocab], Chains(head, target, TEXT).at(5, 1)[1])


def test_only_a_long_window_is_dropped_for_llama_cpp_unasked(target, tmp_path):
    short, long = (
        StoredHead("", noisy_head(target, "eagle3", sliding_window=size), {}) for size in (3, 1024)
    )
    with pytest.raises(DraftheadError, match=r"(?s)a sliding window.*--adapt"):
        export(short, target, "llama.cpp", tmp_path)
    for stored, engine, adapt, window in [
        (long, "vllm", False, 1024),
        (long, "llama.cpp", False, None),
        (short, "llama.cpp", True, None),
    ]:
        with warnings.catch_warnings(record=True, action="always") as said:
            export(stored, target, engine, tmp_path, adapt=adapt)
        assert any("tokens is dropped" in str(one.message) for one in said) != bool(window)
        assert load_head(tmp_path).bind(target).layer_window(0) == window


def test_adapting_gives_the_new_tokens_no_markov_bias(target, tmp_path):
    head = noisy_head(target, "dspark", markov_rank=4)
    export(StoredHead("", head, {}), target, "sglang", tmp_path, adapt=True)
    whole = Chains(load_head(tmp_path).bind(target), target, TEXT).at(5, 1)[1]
    torch.testing.assert_close(whole[:, head.vocab], Chains(head, target, TEXT).at(5, 1)[1])


def test_each_engine_is_told_of_a_window_and_of_the_number_of_drafts(target, tmp_path):
    def exported(kind, engine, **options):
        return export(
            StoredHead("", noisy_head(target, kind, 48, **options), {}), target, engine, tmp_path
        )

    assert (
        "--speculative-draft-window-size 7"
        in exported("eagle3", "sglang", sliding_window=8)["sglang"]
    )
    commands = exported("dspark", "vllm", block_size=5, sliding_window=8, causal_layers="sliding")
    assert (
        '"method": "dspark"' in commands["vllm"]
        and '"num_speculative_tokens": 5' in commands["vllm"]
    )
    assert (
        "DSPARK" in commands["sglang"] and "--speculative-num-draft-tokens 6" in commands["sglang"]
    )
    config = AutoConfig.from_pretrained(tmp_path)
    assert (config.layer_types, config.sliding_window, config.is_causal) == (
        ["sliding_attention"] * 2,
        8,
        True,
    )
    assert (
        "--spec-type draft-dflash "
        in exported("dflash2", "llama.cpp", selector_top_k=4, **MIXED)["llama.cpp"]
    )
    stored = gguf.GGUFReader(tmp_path / "head.gguf")
    assert stored.fields["dflash.attention.sliding_window_pattern"].contents() == [True, False]
    assert stored.fields["dflash.attention.causal"].contents() is False
    names = {"blk.1.ffn_conv_base", "blk.0.attn_conv_proj.weight", "selector_successor.weight"}
    assert names <= {tensor.name for tensor in stored.tensors}


def test_a_block_head_for_a_target_that_scales_its_embedding_can_be_trained_on_the_stored_rows(
    tmp_path,
):
    target = load_target(tiny.make_model("gemma4"))
    with pytest.raises(DraftheadError, match=r"head\.embedding_scale=1"):
        check_engine(noisy_head(target, "dflash").config, "vllm", target)
    head = noisy_head(target, "dflash", embedding_scale=1.0)
    torch.testing.assert_close(
        head.reembed(target.embed(torch.arange(48))), target.embedding.weight
    )
    export(StoredHead("", head, {}), target, "vllm", tmp_path)
    assert "input_embedding_scale" not in (tmp_path / "config.json").read_text()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_an_export_replaces_only_an_earlier_one(folder, tmp_path, cli):
    before, out = contents(folder), tmp_path / "out"
    status, _, error = cli("export", folder, "--format", "vllm", "--out", folder)
    assert (status, contents(folder)) == (1, before) and "Choose another --out" in error
    assert cli("export", folder, "--format", "vllm", "--out", out)[0] == 0
    (out / "notes.txt").write_text("mine")
    assert cli("export", out, "--format", "llama.cpp", "--out", out)[0] == 0
    assert sorted(contents(out)) == ["README.md", "drafthead.json", "head.gguf", "notes.txt"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda p: p.tensors.pop("norm.weight"), "norm.weight is missing"),
        (lambda p: p.tensors.update({"norm.weight": torch.ones(32)}), "logits differ"),
        (lambda p: p.config.update(rope_parameters={"rope_theta": 5000}), "logits differ"),
        (lambda p: p.config.update(eagle_aux_hidden_state_layer_ids=[1, 3, 4]), "taps"),
    ],
)
def test_a_wrong_export_is_caught_and_the_earlier_one_stays(
    fault, message, folder, tmp_path, cli, monkeypatch
):
    words, write = ("export", folder, "--format", "vllm", "--out", tmp_path / "out"), eagle3.write
    cli(*words)
    before = contents(tmp_path / "out")

    def faulty(*arguments):
        fault(published := write(*arguments))
        return published

    monkeypatch.setattr(eagle3, "write", faulty)
    status, printed, error = cli(*words)
    assert (status, printed, contents(tmp_path / "out")) == (1, "", before) and message in error


def test_only_an_upload_that_was_asked_for_reaches_the_hub(folder, tmp_path, cli, monkeypatch):
    calls = []

    class Hub:
        def create_repo(self, name, private, exist_ok):
            if name == "me/locked":
                raise OSError("403 Forbidden")
            calls.append((name, private))
            return SimpleNamespace(repo_id=name)

        def upload_folder(self, repo_id, folder_path, allow_patterns):
            calls.append((repo_id, folder_path, sorted(allow_patterns)))

    monkeypatch.setattr(huggingface_hub, "HfApi", Hub)
    words = "export", folder, "--format", "vllm", "--out", (out := tmp_path / "out")
    assert (cli(*words)[0], cli(*words, "--push-to-hub", "a/b/c")[0], calls) == (0, 1, [])
    (out / "notes.txt").write_text("mine")
    assert cli(*words, "--push-to-hub", "me/head", "--private")[0] == 0
    files = ["README.md", "config.json", "drafthead.json", "model.safetensors"]
    assert calls == [("me/head", True), ("me/head", out, files)]
    assert '"model": "me/head"' in (out / "README.md").read_text()
    status, _, error = cli(*words, "--push-to-hub", "me/locked")
    assert status == 1 and "complete in" in error and "403" in error
