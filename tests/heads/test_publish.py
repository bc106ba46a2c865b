"""A published export has a card and commands, and tells nothing about this machine."""

import json
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from drafts import noisy_head
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from drafthead import DraftheadError
from drafthead.heads.checkpoint import StoredHead, load_head, save_head
from drafthead.heads.formats.engines.launch import command
from drafthead.heads.formats.export.write import export
from drafthead.targets.hf_target import HFTarget
from drafthead.targets.loading.pretrained import load_target
from drafthead.utils.hub import Location

pytestmark = pytest.mark.filterwarnings("ignore:vLLM dropped Medusa")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private") / "model"
    return load_target(
        tiny.save(tiny.make_model(num_hidden_layers=8), folder, tiny.word_tokenizer(48)),
        device="cpu",
    )


def card_of(target, provenance, out, kind="eagle3", **options):
    export(StoredHead("", noisy_head(target, kind, **options), provenance), target, "vllm", out)
    return (out / "README.md").read_text()


def test_the_licence_is_in_the_cards_header_and_survives_a_conversion(target, tmp_path, cli):
    save_head(noisy_head(target, "eagle3"), tmp_path / "head", {})

    def header(source, out, *words):
        status, _, remarks = cli(
            "export", tmp_path / source, "--format", "vllm", "--out", tmp_path / out, *words
        )
        assert status == 0
        return yaml.safe_load((tmp_path / out / "README.md").read_text().split("---")[1]), remarks

    fields, remarks = header("head", "bare")
    assert "license" not in fields and "--license" in remarks
    assert header("head", "first", "--license", "Apache 2.0")[0]["license"] == "apache-2.0"
    fields, remarks = header("first", "second")
    assert fields["license"] == "apache-2.0" and "--license" not in remarks
    status, _, error = cli(
        "export", tmp_path / "head", "--format", "vllm", "--out", tmp_path / "x", "--license", "a:b"
    )
    assert status == 1 and "apache-2.0" in error


def test_the_card_gives_tau_for_the_chain_that_its_commands_draft(target, tmp_path):
    measured = {"chain_tau": {"3": 1.875, "5": 2.25}, "held_out_prompts": 31, "held_out_tau": 2.5}
    assert "chain of 3, as the commands above draft it, on 31 held-out prompts: 1.88" in card_of(
        target, measured, tmp_path
    )
    card = card_of(target, measured, tmp_path, "dflash", block_size=6)
    assert '"num_speculative_tokens": 5' in card and "2.25" in card and "1.88" not in card
    assert "without a record of its τ" in card_of(target, {"chain_tau": {"1": 1.5}}, tmp_path)


def test_the_card_lists_every_stage_of_training_in_order(target, tmp_path):
    lineage = [{"source": "lab/head@abc"}, {"tokens": 434350}]
    card = card_of(
        target, {"lineage": lineage, "tokens": 3515, "recipe": {"head.init": "second"}}, tmp_path
    )
    assert card.index("lab/head@abc") < card.index("tokens: 434350") < card.index("tokens: 3515")
    assert "not on record" in card_of(target, {"recipe": {"head.init": "first"}}, tmp_path)


def test_the_card_says_if_any_stage_learned_from_traffic(target, tmp_path):
    served = {"step": 2, "served": {"held_out_tau": 1.77, "lookup": True}}
    card = card_of(target, served, tmp_path)
    assert "with prompt lookup, on held-out requests: 1.77" in card and "memorised" in card
    card = card_of(target, {"lineage": [served], "step": 5}, tmp_path)
    assert "prompts: a server's traffic" in card and "memorised" in card
    assert "memorised" not in card_of(target, {"step": 5}, tmp_path)


@pytest.mark.parametrize(
    ("family", "kind", "engine"),
    [
        ("llama", "eagle3", "vllm"),
        ("llama", "eagle3", "llama.cpp"),
        ("llama", "dflash", "speculators"),
        ("llama", "medusa", "medusa"),
        ("llama", "mtp", "vllm"),
        ("qwen3_next", "mtp", "sglang"),
    ],
)
def test_no_file_holds_a_local_path(family, kind, engine, tmp_path, monkeypatch):
    secret = tmp_path / "secret-client"
    model = Path(tiny.save(tiny.make_model(family), secret / "model", tiny.word_tokenizer(48)))
    for name, key in ("config.json", "_name_or_path"), ("tokenizer_config.json", "name_or_path"):
        (model / name).write_text(
            json.dumps(json.loads((model / name).read_text()) | {key: str(model)})
        )
    recipe = {
        "target": str(model),
        "data.mix": [{"path": "C:\\secret-client\\a.csv"}],
        "data.system": "/no_think",
    }
    provenance = {
        "recipe": recipe,
        "lineage": [{"recipe": {"head.init": "/gone/secret-client/first"}}],
    }
    target = load_target(model, device="cpu")
    export(StoredHead("", noisy_head(target, kind, 48), provenance), target, engine, secret / "out")
    assert [
        file.name for file in (secret / "out").iterdir() if b"secret-client" in file.read_bytes()
    ] == []
    stored = load_head(secret / "out")
    assert stored.provenance["recipe"] == recipe | {
        "target": "model",
        "data.mix": [{"path": "a.csv"}],
    }
    if family == "llama":
        assert stored.target_name == str(model)
        monkeypatch.setenv("DRAFTHEAD_CACHE", str(tmp_path / "another machine"))
        with pytest.raises(DraftheadError, match=r"local folder named model.*--target"):
            load_head(secret / "out").target_name  # noqa: B018


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("tied", "module"),
    [(False, "q_proj"), (True, "q_proj"), (True, "lm_head"), (True, "embed_tokens")],
)
def test_the_commands_for_an_adapter_serve_the_merged_model(
    tied, module, tmp_path, cli, monkeypatch
):
    config = LoraConfig(target_modules=[module, "v_proj"], init_lora_weights=False)
    original = tiny.make_model(num_hidden_layers=8, tie_word_embeddings=tied).bfloat16()
    base = tiny.save(original, tmp_path / "base", tiny.word_tokenizer(48))
    model = AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    tuned = get_peft_model(model, config).eval()
    tuned.save_pretrained(tmp_path / "shop-lora")
    save_head(noisy_head(load_target(tmp_path / "shop-lora"), "eagle3"), tmp_path / "head", {})
    monkeypatch.chdir(tmp_path)
    status, printed, _ = cli("export", "head", "--format", "vllm", "--out", "out")
    merge, vllm, sglang = map(shlex.split, printed.splitlines())
    assert (status, merge[:2]) == (0, ["python", "-c"])
    exec(merge[2], {})
    assert vllm[2] == sglang[sglang.index("--model-path") + 1]
    ids = torch.tensor([[7, 3, 9]])
    served = AutoModelForCausalLM.from_pretrained(vllm[2])(ids).logits
    torch.testing.assert_close(served, tuned(ids).logits, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(served, original(ids).logits.float(), atol=0.5)
    assert AutoTokenizer.from_pretrained(vllm[2])("w5 w6")["input_ids"] == [5, 6]
    assert str(tmp_path.parent) not in Path("out/README.md").read_text()


def test_vllm_drafts_a_whole_chain_from_a_glm_module(monkeypatch):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    monkeypatch.setitem(tiny.FAMILIES, "glm4_moe", ("glm4_moe", True, experts))
    target = load_target(tiny.make_model("glm4_moe"))
    words = shlex.split(
        command("vllm", noisy_head(target, "mtp", 48), target, Location("me/model"))
    )
    assert words[2] == "me/model"
    assert json.loads(words[4]) == {"method": "mtp", "num_speculative_tokens": 3}


@pytest.mark.parametrize(
    ("name", "engine", "starts"),
    [
        ("lab/model", "vllm", ["vllm serve lab/model --speculative-config"]),
        ("lab/model@v1", "vllm", ["vllm serve lab/model --revision v1 --speculative-config"]),
        (
            "lab/model/chat@v1",
            "sglang",
            [
                "hf download lab/model --revision v1 --include 'chat/*' --local-dir model",
                "python -m sglang.launch_server --model-path model/chat --speculative-algorithm",
            ],
        ),
        (
            "lab/model",
            "llama.cpp",
            [
                "hf download lab/model --local-dir model",
                "python convert_hf_to_gguf.py model --outfile model.gguf",
                "hf download me/head --local-dir head",
                "llama-server -m model.gguf -md head/head.gguf --spec-type draft-eagle3",
            ],
        ),
    ],
)
def test_a_target_on_the_hub_is_named_as_the_engine_takes_it(name, engine, starts):
    target = HFTarget(tiny.make_model(), None, name)
    lines = command(engine, noisy_head(target, "eagle3"), target, Location("me/head")).splitlines()
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts
