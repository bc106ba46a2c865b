"""Names on the hub, against a hub on localhost."""

import re

import pytest
from huggingface_hub import constants

import hub
from drafthead.utils.hub import Location, hub_problem


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("gpt2", ("gpt2", "", None)),
        ("gpt2@v1", ("gpt2", "", "v1")),
        ("owner/name", ("owner/name", "", None)),
        ("owner/name/a/b@refs/pr/4", ("owner/name", "a/b", "refs/pr/4")),
    ],
)
def test_a_hub_name_is_split_and_read_back(name, parts):
    assert Location.parse(name) == Location(*parts)
    assert str(Location.parse(name)) == name


def test_a_path_wins_and_what_is_no_hub_id_is_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner/name@v1").mkdir(parents=True)
    for name in "owner/name@v1", "./missing", "../missing", "/missing/model", "a b", "owner/name@":
        assert Location.parse(name) == Location(str((tmp_path / name).resolve()), local=True)
    assert not Location.parse("owner/other").local


@pytest.fixture
def repository(tmp_path):
    for version in "old", "new":
        (tmp_path / version / "part").mkdir(parents=True)
        (tmp_path / version / "part" / "a.txt").write_text(version)
    revisions = {"main": tmp_path / "new", "v1": tmp_path / "old"}
    with hub.serving({"owner/name": revisions}, tmp_path / "cache"):
        yield revisions


def test_a_revision_is_pinned_to_its_commit_and_stays_so_offline(repository, monkeypatch):
    for offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        pinned = Location.parse("owner/name/part@v1").pinned()
        assert pinned.revision == hub.commit_of(repository["v1"])
        assert pinned.file("a.txt").read_text() == "old"
        assert Location.parse("owner/name/part").pinned().file("a.txt").read_text() == "new"
        assert pinned.file("b.txt") is None


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("owner/gated", "gated.*hf auth login.*Access is restricted"),
        ("owner/other", "no such repository.*hf auth login"),
        ("owner/name@v2", "no such revision"),
    ],
)
def test_a_refusal_is_worded_with_its_remedy(repository, name, remedy):
    with pytest.raises(OSError) as caught:
        Location.parse(name).pinned().file("a.txt")
    assert re.search(remedy, hub_problem(caught.value))
