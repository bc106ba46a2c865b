"""Recipes' YAML, scratch files, and text that is safe to print."""

import json

import pytest

from drafthead import DraftheadError
from drafthead.training.recipe import load_recipe
from drafthead.utils.console import printable
from drafthead.utils.files import replacing, write_json

ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
RECIPES = {
    "deep": ("seed: " + "[" * 600 + "]" * 600, "limit is 32 levels"),
    "circular": ("data: &a {template: *a}", "limit is 32 levels"),
    "aliases": (ALIASES, "limit of 100,000 values"),
    "large": ("a" * 1_000_001, "limit of 1,000,000 bytes"),
    "digits": ("seed: " + "1" * 5000, "digits"),
    "overflow": ("train: {minutes: " + "1" * 400 + "}", "must be a number"),
    "date": ("target: 2026-13-01", "month"),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_past_a_limit_is_refused_with_the_cause(name, tmp_path):
    text, message = RECIPES[name]
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(DraftheadError, match=message):
        load_recipe(str(tmp_path / "recipe.yaml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {minutes: 1}\ntarget: a\ntrain: {depth: 2}", "train twice, on lines 1 and 3"),
        ("target: a\ndata:\n  mix:\n  - path: a\n    'path': b", "path twice, on lines 4 and 5"),
    ],
)
def test_a_key_that_is_given_twice_is_refused_with_both_lines(text, message, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(DraftheadError, match=f"recipe.yaml gives {message}"):
        load_recipe(str(tmp_path / "recipe.yaml"))


def test_a_dotted_key_has_the_same_limit():
    with pytest.raises(DraftheadError, match="limit is 32 levels"):
        load_recipe(None, ["data.template" + ".a" * 5000 + "=1"])


def test_two_writers_with_one_process_id_do_not_share_a_scratch_file(tmp_path):
    with replacing(tmp_path / "a") as first, replacing(tmp_path / "a") as second:
        first.write_text("first")
        second.write_text("second")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "first"}


def test_text_cannot_steer_or_reorder_a_terminal_even_from_a_json_file(tmp_path):
    text = "é\x1b\x9b\u202e\u2067\u2028\udce9"
    assert printable(text) == r"é\x1b\x9b\u202e\u2067\u2028\udce9"
    write_json(tmp_path / "a.json", text)
    written = (tmp_path / "a.json").read_text(encoding="utf-8")
    assert written.strip().isprintable() and "é" in written
    assert json.loads(written) == text
