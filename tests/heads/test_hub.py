"""Heads from a hub on localhost."""

import shutil

import pytest
import torch
from drafts import Chains, noisy_head
from huggingface_hub import constants
from published import TARGET, TEXT, publish

from drafthead import DraftheadError
from drafthead.heads.checkpoint import StoredHead, load_head, save_head
from drafthead.heads.formats.export.write import export
from hub import commit_of, serving


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folders of lab/head, by revision. A local folder is named like its owner."""
    revisions = {name: tmp_path / name for name in ("main", "v1")}
    for folder in *revisions.values(), tmp_path / "lab":
        folder.mkdir()
    monkeypatch.chdir(tmp_path)
    with serving({"lab/head": revisions}, tmp_path / "cache"):
        yield revisions


def test_only_the_config_and_one_set_of_weights_are_fetched_and_they_load_offline(
    hub, tmp_path, monkeypatch
):
    expected = publish(hub["main"], "DFlash")
    (hub["main"] / "pytorch_model.bin").write_text("a second copy")
    load_head("lab/head")
    fetched = tmp_path.glob("cache/*/snapshots/*/*")
    assert sorted(file.name for file in fetched) == ["config.json", "model.safetensors"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    logits = Chains(load_head("lab/head").bind(TARGET), TARGET, TEXT).at(len(TEXT) - 1, 3)[1]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


def test_a_mistyped_folder_among_other_heads_is_not_sent_to_the_hub(hub, tmp_path):
    for folder in hub["main"], tmp_path / "lab/heads":
        save_head(noisy_head(TARGET, "medusa"), folder, {})
    with pytest.raises(DraftheadError, match=r"no head lab/head\..*lab/head@main"):
        load_head("lab/head")
    assert load_head("lab/head@main").head.config.kind == "medusa"


def test_a_mask_embedding_beside_the_weights_is_noticed(hub):
    publish(hub["main"], "DFlash")
    (hub["main"] / "mask_embedding.pt").write_text("rows")
    with pytest.raises(DraftheadError, match="mask embedding of its own"):
        load_head("lab/head")


@pytest.mark.parametrize("subfolder", ["", "/a/b"])
@pytest.mark.parametrize("revision", ["", "@v1"])
def test_a_revision_and_a_subfolder_are_loaded_and_the_commit_is_recorded(subfolder, revision, hub):
    for name, folder in hub.items():
        for place in "", "/a/b":
            save_head(
                noisy_head(TARGET, "medusa"), folder / place.lstrip("/"), {"note": name + place}
            )
    branch = revision.lstrip("@") or "main"
    pinned = f"lab/head{subfolder}@{commit_of(hub[branch])}"
    assert load_head(f"lab/head{subfolder}{revision}").provenance == {
        "note": branch + subfolder,
        "source": pinned,
    }
    assert load_head(pinned).provenance["note"] == branch + subfolder


def test_a_gguf_file_is_found_under_any_name(hub, tmp_path):
    head = noisy_head(TARGET, "eagle3")
    export(StoredHead("", head, {}), TARGET, "llama.cpp", tmp_path / "out")
    for path in hub["main"] / "Draft-F16.gguf", hub["v1"] / "a.gguf", hub["v1"] / "b.gguf":
        shutil.copy(tmp_path / "out/head.gguf", path)
    for name in "lab/head", "lab/head/b.gguf@v1":
        torch.testing.assert_close(
            load_head(name).bind(TARGET).fc.weight, head.fc.weight, atol=1e-3, rtol=1e-3
        )
    for name in "lab/head@v1", hub["v1"]:
        with pytest.raises(DraftheadError, match=r"several GGUF files.*a\.gguf, b\.gguf"):
            load_head(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/gated", "is gated.*hf auth login"),
        ("lab/typo", "no head lab/typo on this machine.*no such repository"),
        ("lab/head@v2", "no such revision"),
        ("lab/head/nowhere", r"no config\.json, and no \.gguf"),
    ],
)
def test_the_hubs_refusal_comes_with_its_remedy(name, message, hub):
    with pytest.raises(DraftheadError, match=message):
        load_head(name)
