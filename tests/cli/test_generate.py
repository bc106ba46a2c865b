import io
import re
import subprocess
import sys
from importlib.resources import files

import pytest

import tiny
from drafthead.heads import checkpoint
from drafthead.heads.checkpoint import save_head
from drafthead.inference import Engine
from gguf_files import write_gguf


def test_the_answer_goes_to_stdout_and_drafts_are_coloured_on_request(cli, toy_head):
    words = [
        "generate",
        "w1 w2",
        "--head",
        toy_head,
        "--device",
        "cpu",
        "--max-new-tokens",
        20,
        "--tree-nodes",
        4,
    ]
    (done,) = Engine.from_pretrained(toy_head, device="cpu", tree_nodes=4).generate(["w1 w2"], 20)
    status, text, remarks = cli(*words)
    assert (status, text) == (0, done.text + "\n")
    assert re.search(rf"20 tokens, τ {done.tau:.2f}, [\d.]+ tokens/s", remarks)
    coloured = cli(*words, "--color", "always")[1]
    assert re.sub(r"\x1b\[\d+m", "", coloured) == text
    assert coloured.count("\x1b[32m") >= 19 - done.steps > 0
    assert cli(*words, "--acceptance", "typical")[2].count("LOSSY") == 2


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "drafts from prompt lookup"),
        (["--head", "none"], "no drafts"),
        (["--no-lookup"], "no drafts"),
    ],
)
def test_a_target_without_a_head_drafts_by_lookup_unless_told_not_to(flags, said, cli, toy_model):
    status, _, remarks = cli("generate", "w1", "--target", toy_model, "--max-new-tokens", 2, *flags)
    assert status == 0 and said in remarks


def test_a_shipped_head_is_chosen_by_the_targets_weights(tmp_path, monkeypatch):
    models = [tiny.quantizable_model("llama", seed=seed, head_dim=8) for seed in (0, 1)]
    save_head(tiny.random_head(models[0]), tmp_path / "smollm2-1.7b", {})
    (tmp_path / "smollm2-135m").symlink_to(files("drafthead.recipes") / "smollm2-135m")
    monkeypatch.setattr(checkpoint, "files", lambda _: tmp_path)
    write_gguf(tmp_path / "same.gguf", models[0])
    same, other = (tiny.save(model, tmp_path / str(i)) for i, model in enumerate(models))
    for target, matches in (same, True), (tmp_path / "same.gguf", True), (other, False):
        summary = Engine.from_pretrained("auto", target, device="cpu").summary
        assert ("the head smollm2-1.7b and" in summary) == matches and "lookup" in summary


def test_a_models_control_characters_stay_text(cli, chat_model):
    (escape,) = tiny.byte_tokenizer().encode("\x1b")
    words = ["--target", chat_model, "--logit-bias", f"{escape}=100", "--max-new-tokens", 2]
    assert cli("generate", "hi", *words)[1] == "\\x1b\\x1b\n"


@pytest.fixture
def piped(cli, chat_model, monkeypatch):
    """Pipes a text to a command, and gives the prompts that it makes and its remarks."""
    asked, stream = [], Engine.stream
    monkeypatch.setattr(
        Engine,
        "stream",
        lambda self, prompts, **o: asked.extend(prompts) or stream(self, prompts, **o),
    )

    def run(text, *words):
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        return asked, cli(*words, chat_model, "--max-new-tokens", 3)[2]

    return run


def test_chat_keeps_the_conversation_until_it_is_cleared(piped):
    asked, remarks = piped(f"one\n\ntwo\n/clear\nthree\n{'x' * 300}", "chat", "--system", "Hi.")
    assert [message["role"] for message in asked[1]] == ["system", "user", "assistant", "user"]
    assert [message["content"] for message in asked[1][1::2]] == ["one", "two"]
    assert [message["content"] for message in asked[2]] == ["Hi.", "three"]
    assert "Shorten it. /clear starts" in remarks


def test_generate_takes_piped_input_as_one_prompt(piped):
    assert piped("one\n\ntwo\n", "generate", "--target")[0] == ["one\n\ntwo"]
    assert "input is empty" in piped("\n", "generate", "--target")[1]


def test_a_file_or_folder_in_the_wrong_place_is_pointed_to_its_own(cli, toy_head, tmp_path):
    (tmp_path / "a.gguf").touch()
    assert "Give it with --target" in cli("generate", tmp_path / "a.gguf")[2]
    assert "Give it with --head" in cli("chat", toy_head)[2]
    folder = tiny.save(tiny.make_model(), tmp_path / "bare")
    assert f"Give its folder, {folder}" in cli("chat", f"{folder}/model.safetensors")[2]
    assert "Give --tokenizer" in cli("generate", "hi", "--target", folder)[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["generate", "w1", "--target", "./no/such/model"],
            "cannot load the model ./no/such/model",
        ),
        (["generate", "w1", "--head", "./no/such/head"], "there is no head"),
        (["generate", "w1", "--head", "TOY"], "not that of a drafthead head"),
        (
            ["generate", "w1", "--head", "smollm2-135m", "--target", "TOY"],
            "was trained for HuggingFaceTB",
        ),
        (["generate", "w1 " * 60, "--target", "TOY"], "has 60 tokens"),
        (["generate", "hello", "--target", "TOY"], "cannot tokenize"),
        (["bench", "--target", "TOY", "--head", "none"], "nothing to draft with"),
        (["generate", "w1", "--head", "auto"], "auto needs a target"),
        (["bench", "--prompts", "absent.jsonl"], "there is no file"),
        (["train"], "no target"),
        (["generate", "TOY"], "Give it with --target"),
        (["chat", "smollm2-135m"], "Give it with --head"),
        (["generate", "w1", "--draft-model", "TOY"], "Give --target"),
    ],
)
def test_bad_input_gets_a_short_message(cli, toy_model, words, message):
    status, text, remarks = cli(*(toy_model if word == "TOY" else word for word in words))
    assert (status, text) == (1, "")
    assert message in remarks and len(remarks[remarks.index("error: ") :].splitlines()) <= 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", "hi", "--temprature", "1"], "Did you mean --temperature?"),
        (["generate", "hi", "--model", "gpt2"], "Did you mean --target?"),
        (["chat", "--model=gpt2"], "Did you mean --target?"),
        (["generate", "gpt2", "hi"], "give a model with --target"),
        (["train", "--quantize", "int8"], "write quantize=int8"),
        (["serv"], "Did you mean serve?"),
        (["--verison"], "Did you mean --version?"),
        (["generate", "hi", "--head", "smolm2-135m"], "Did you mean smollm2-135m?"),
        (["serve", "--head", "lokup"], "Did you mean lookup?"),
        (["bench", "--against-heads", "./none"], "there is no head ./none"),
        (["audit", "--dtype", "half"], "invalid choice"),
    ],
)
def test_a_typo_is_refused_before_torch_is_imported(words, message):
    code = (
        "import sys; sys.modules['torch'] = None; from drafthead.cli import main; sys.exit(main())"
    )
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert done.returncode in (1, 2) and message in done.stderr
