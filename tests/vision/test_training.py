"""Rows with images train a head on the target's states for those images."""

import base64
import json

import datasets
import pytest
import torch

from drafthead.inference import Engine
from drafthead.targets.chat.messages import checked, pictures_of
from drafthead.training.data.readers.files import read_rows
from drafthead.training.data.store import Shard
from drafthead.utils.errors import DraftheadError
from tiny_vision import asking, file_bytes, picture, url

PNG = file_bytes(picture(0))
TEXT = {"type": "text", "text": "What?"}
QUICK = "--cpu", "train.max_steps=2", "train.evaluations=1", "data.max_new_tokens=8"


def turns(*contents):
    roles = "human", "gpt"
    return [{"from": role, "value": one} for role, one in zip(roles, contents, strict=False)]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def written(folder, rows, name="rows.jsonl"):
    (folder / "pics").mkdir(exist_ok=True)
    for seed in range(12):
        picture(seed).save(folder / f"pics/{seed}.png")
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / name)


def shown(row):
    """The first message's parts: each text, and each image's pixels."""
    (message,) = checked(row.messages[:1])
    pixels = iter(one.decoded().tobytes() for one in pictures_of([message]))
    return [part.get("text") or next(pixels) for part in message["content"]]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "What?", "image": "pics/0.png"},
        {"Prompt": "What?", "Image Path": " pics\\0.png"},
        {"prompt": "What?", "images": [url(PNG)]},
        {"prompt": "What?", "image": base64.b64encode(PNG).decode()},
        {"prompt": "What?", "images": '["pics/0.png"]'},
        {"prompt": "What?", "file_name": "pics/0.png"},
        {"prompt": "What?", "image": {"path": "pics/0.png", "bytes": None}},
        {"prompt": "What?", "image": "pics/0.png", "image_url": "https://example.org/0.png"},
        {"prompt": "What?", "image_url": "https://example.org/0.png", "image_b64": url(PNG)},
        {"prompt": "What?", "image": "pics/0.png", "filename": "0.png", "image_id": "COCO_0.jpg"},
        {"prompt": "What?", "image_name": "pics/0.png"},
        {"messages": [{"role": "user", "content": "What?", "images": ["pics/0.png"]}]},
        {"question": "What?", "image_1": "pics/0.png", "image_2": None},
        {"conversations": turns("<image>\nWhat?", "That."), "image": "pics/0.png"},
        {"messages": user({"type": "image", "text": None}, TEXT), "images": ["pics/0.png"]},
        {"messages": user({"type": "image", "image": "pics/0.png"}, TEXT)},
        {"messages": user({"image": "pics/0.png"}, {"text": "What?"})},
        {"messages": user({"type": "image_url", "image_url": {"url": url(PNG)}}, TEXT)},
        {"texts": [{"user": "What?", "assistant": "That.", "source": "x"}], "images": [url(PNG)]},
    ],
)
def test_each_convention_gives_the_same_message(row, tmp_path):
    (read,) = read_rows(written(tmp_path, [row]))
    assert shown(read) == [picture(0).tobytes(), "What?"] and not read.media


def test_tables_parquet_and_saved_data_sets(tmp_path):
    written(tmp_path, [])
    (tmp_path / "a.csv").write_text("Question;Image\nWhat?;pics/0.png\n")
    table = datasets.Dataset.from_dict({"question": ["What?"], "image": [{"bytes": PNG}]})
    table = table.cast_column("image", datasets.Image())
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "saved")
    (tmp_path / "a.json").write_text('[{"question": "What?", "image": "pics/0.png"}]')
    for name in "a.csv", "a.json", "a.parquet", "saved":
        assert shown(*read_rows(str(tmp_path / name))) == [picture(0).tobytes(), "What?"]


def test_several_images_go_to_their_places_in_order(tmp_path):
    rows = [
        {"conversations": turns("A<image>B\n<image>"), "images": ["pics/1.png", "pics/2.png"]},
        {"prompt": "A<image>B<image>", "image_10": "pics/2.png", "image_9": "pics/1.png"},
    ]
    for row in read_rows(written(tmp_path, rows)):
        assert shown(row) == ["A", picture(1).tobytes(), "B", picture(2).tobytes()]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "image": "pics/99.png"}, "no image 'pics/99.png' in .*image_folder"),
        ({"prompt": "a", "image": "https://example.org/0.png"}, "nothing is fetched"),
        ({"prompt": "a", "image": "~" + "long " * 60}, "there is no image"),
        ({"conversations": turns("<image>\nWhat?")}, "0 images .* places for 1"),
        ({"prompt": "a", "image": url(PNG[:-40])}, "cut short"),
        ({"prompt": "<image><image>", "image": "pics/0.png"}, "1 images .* places for 2"),
        ({"messages": user({"type": "image"}, TEXT)}, "0 images .* places for 1"),
        ({"text": "A caption.", "image": "pics/0.png"}, "no prompt"),
        ({"prompt": "a", "image": "pics/0.png", "audio": "a.wav"}, "its audio is not text"),
        ({"prompt": "a", "image": "pics/0.png", "second": "pics/1.png"}, "second is not"),
    ],
)
def test_a_row_whose_images_are_unclear_is_refused(row, cause, tmp_path):
    with pytest.raises(DraftheadError, match=f"line 1: .*{cause}"):
        read_rows(written(tmp_path, [row]))


def question(seed):
    return {"prompt": "Say what this is.", "image": f"pics/{seed}.png", "response": "A picture."}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("smolvlm", ["data.disk_gb=0"]),
        ("smolvlm", ["data.answers=data"]),
        ("qwen3_5", []),
        ("gemma3", ["data.answers=data"]),
    ],
)
def test_stored_states_are_those_of_each_rows_own_image(family, keys, cli, vision_model, tmp_path):
    original = vision_model(family)
    rows = written(tmp_path, [*map(question, range(11)), {"prompt": "Text.", "response": "Yes."}])
    out = tmp_path / "out"
    words = "--target", original.folder, "--data", rows, "--out", out, "head.taps=[1,2,3]"
    status, _, remarks = cli("train", *words, *QUICK, *keys, "data.tokens=1000")
    assert status == 0, remarks

    shard = Shard(out / "checkpoints/data/round-00000.safetensors")
    examples = [e for e in map(shard.read, range(len(shard))) if e.has_images]
    inputs = [original.inputs(asking(picture(seed), "Say what this is.")) for seed in range(11)]
    with torch.no_grad():
        states = [original.model(**one, output_hidden_states=True).hidden_states for one in inputs]
    expected = torch.stack([torch.cat(one[1:4], -1)[0] for one in states])
    errors = torch.stack([(expected - e.states[: e.start]).norm(dim=(1, 2)) for e in examples])
    assert len(set(errors.argmin(1).tolist())) == len(examples) >= 10
    assert (errors.min(1).values / expected.norm(dim=(1, 2)).min()).max() < 0.01

    prompt = asking(picture(20), "And this?")
    (completion,) = Engine.from_pretrained(out, tree_nodes=4).generate(prompt, 12)
    assert completion.token_ids == original.answer(prompt)[1]


@pytest.mark.parametrize("answers", ["target", "data"])
def test_a_row_whose_images_exceed_the_context_is_counted(answers, cli, vision_model, tmp_path):
    crowded = question(0) | {"image": ["pics/0.png"] * 28}
    plain = question(0) | {"image": 0}
    rows = written(tmp_path, [crowded, plain, *map(question, range(12))])
    words = "--target", vision_model().folder, "--data", rows, "--out", tmp_path / "out"
    status, _, remarks = cli("train", *words, *QUICK, f"data.answers={answers}", "data.tokens=999")
    assert status == 0 and "with their images, over data.max_length (once)" in remarks


def test_states_are_never_computed_again_without_the_images(cli, vision_model, tmp_path):
    rows = written(tmp_path, map(question, range(12)))
    words = "train", "--target", vision_model().folder, "--data", rows, *QUICK
    for key in "data.states=online", f"data.writer={vision_model().folder}":
        status, _, remarks = cli(*words, "--out", tmp_path / "a", key)
        assert status == 1 and "would lose the images" in remarks
    status, _, remarks = cli(*words, "--out", tmp_path / "a", "data.max_length=32")
    assert status == 1 and "Raise data.max_length" in remarks

    store = f"data.store={tmp_path / 'store'}"
    assert cli(*words, store, "--out", tmp_path / "b", "head.taps=[1,2,3]")[0] == 0
    status, _, remarks = cli(*words, store, "--out", tmp_path / "c", "head.taps=[0,1,2]")
    assert status == 1 and "without the images" in remarks

    picture(99).save(tmp_path / "pics/3.png")
    status, _, remarks = cli(*words, store, "--out", tmp_path / "d", "head.taps=[1,2,3]")
    assert status == 1 and "another data" in remarks


def test_pages_train_a_head_that_starts_from_a_text_models(cli, vision_model, chat_model, tmp_path):
    donor, out = tmp_path / "donor", tmp_path / "out"
    assert cli("train", "--target", chat_model, "--out", donor, *QUICK, "data.held_out=2")[0] == 0
    words = "smolvlm-256m", "--target", vision_model().folder, "--out", out, f"head.init={donor}"
    keys = "quantize=null", "data.tokens=50", "data.held_out=3", "data.batch_size=2"
    status, _, remarks = cli("train", *words, *QUICK, *keys)
    assert status == 0, remarks
    shard = Shard(out / "checkpoints/data/round-00000.safetensors")
    assert all(shard.read(index).has_images for index in range(len(shard)))
    status, _, remarks = cli("export", out, "--format", "vllm", "--out", tmp_path / "export")
    assert status == 1 and "hidden states of a idefics3 model" in remarks


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5", "gemma4_both_ways"])
def test_bench_audit_and_data_take_rows_with_images(family, cli, vision_model, tmp_path):
    rows = written(tmp_path, map(question, range(2)))
    target = "--target", vision_model(family).folder
    words = *target, "--prompts", rows, "--max-new-tokens", 6
    status, shown, remarks = cli("audit", *words, "--samples", 50)
    assert status == 0 and "2 of 2 outputs equal" in shown, shown + remarks
    status, shown, remarks = cli(
        "bench", *words, "--against", "transformers", "--json", tmp_path / "b.json"
    )
    result = json.loads((tmp_path / "b.json").read_text())
    assert status == 0 and '"equal": 2' in json.dumps(result)
    status, shown, _ = cli("data", rows, *target)
    assert status == 0 and ">×" in shown
