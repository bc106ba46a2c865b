"""Images, audio and video in a row are never left out unless that is asked for."""

import json

import pytest

from drafthead.training.data.readers.rows import normalise

ASKED = {"question": "What is this?", "answer": "A cat."}
TEXT = {"type": "text", "text": "What is this?"}


def said(content="What is this?", **keys):
    return {"messages": [{"role": "user", "content": content, **keys}]}


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (ASKED | {"Image": "scan-17"}, "image"),
        (ASKED | {"image_2": {"bytes": b"x"}}, "image_2"),
        (ASKED | {"audio_filepath": "a"}, "audio_filepath"),
        (ASKED | {"file_name": "scans/page 1.JPG"}, "file_name"),
        (ASKED | {"links": ["https://example.com/a.png?size=2"]}, "links"),
        (ASKED | {"scan": "iVBORw0KGgoAAAANSUhEUg"}, "scan"),
        (ASKED | {"scan": bytes(100)}, "scan"),
        (ASKED | {"extra": {"page": "data:application/pdf;base64,JVBER"}}, "extra"),
        (ASKED | {"context": {"array": [0.1], "sampling_rate": 16000}}, "context"),
        ({"text": "A cat.", "video": "7"}, "video"),
        (said(images=["QUJD"]), "images"),
        ({"messages": json.dumps(said(audio={"id": "a"})["messages"])}, "audio"),
        ({"prompt": said(images=["QUJD"])["messages"]}, "images"),
        (said([TEXT, {"type": "image_url", "image_url": {"url": "a"}}]), "image_url"),
        (said([TEXT, {"image": "a"}]), "image"),
        (said([TEXT, {"inline_data": {"mime_type": "audio/wav", "data": "a"}}]), "inline_data"),
        (said([{"type": "tool_result", "content": [TEXT, {"type": "image"}]}]), "image"),
    ],
)
def test_media_is_found_by_its_key_or_its_value(row, key):
    assert normalise(row, "").media == [key]


@pytest.mark.parametrize(
    "row",
    [
        ASKED | {"image": None, "images": [], "audio": "", "videos": "[]"},
        ASKED | {"image_id": 3, "has_image": True, "video_title": "Cats", "md5": bytes(16)},
        ASKED | {"source": "manual.pdf", "rejected": "I have saved it as cat.png"},
        {"prompt": "cat.png", "response": "image/png"},
        said([{"type": "text", "text": "cat.png"}], images=None),
        said() | {"tools": [{"name": "crop", "parameters": {"image": {"default": "a.png"}}}]},
    ],
)
def test_text_about_media_is_text(row):
    assert normalise(row, "").media == []


def test_no_run_is_planned_on_bare_questions_unless_it_is_asked_for(cli, chat_model, jsonl):
    rows = jsonl([ASKED | {"image": "a.png"}] * 3)
    plan = "train", "--dry-run", "--cpu", "--target", chat_model, "--data", rows
    for words in plan, ("data", rows, "--target", chat_model):
        status, _, remarks = cli(*words)
        assert status == 1 and "line 1: its image is not text" in remarks
        status, _, remarks = cli(*words, "data.skip_broken=true")
        assert status == 1 and "rows dropped: images, audio or video (3 times)" in remarks
        status, shown, remarks = cli(*words, "data.drop_media=true")
        assert status == 0 and "parts that are not text (3 times)" in shown + remarks


def test_a_run_from_before_the_refusal_resumes_on_its_rows(train, stopped, jsonl, tmp_path):
    rows = jsonl({"text": f"w1 w2 w3 w4 w{index}", "image": "a.png"} for index in range(10))
    words = "out", "--data", rows, "train.max_steps=3"
    stopped(*words, "data.drop_media=true")
    path = tmp_path / "out/checkpoints/run.json"
    record = json.loads(path.read_text())
    record["stated"].remove("data.drop_media")
    del record["recipe"]["data.drop_media"], record["completed"]["data.drop_media"]
    path.write_text(json.dumps(record))
    train(*words)
    assert "resuming at step 2" in train.errors
