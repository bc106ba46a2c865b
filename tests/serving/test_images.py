"""Every chat route takes `data:` URLs, and none opens a path or fetches a URL."""

import socket

import pytest

from drafthead.inference.loading import load_core
from drafthead.serving.places import Places
from drafthead.serving.protocol import MAX_QUEUE, ApiError
from tiny_vision import asking, file_bytes, picture, url

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
OPTIONS = {"do_image_splitting": False}


@pytest.fixture(scope="module")
def seeing(serve, vision_model):
    core = load_core("lookup", vision_model().folder, processor_kwargs=OPTIONS)
    core.target.generation_config.eos_token_id = 256
    return serve(core)


def body(path, source):
    if path == RESPONSES:
        parts = [{"type": "input_image", "image_url": source, "detail": "auto"}]
        return {
            "input": [{"role": "user", "content": [*parts, {"type": "input_text", "text": "Hi"}]}]
        }
    part = {"type": "image_url", "image_url": {"url": source, "detail": "high"}}
    if path.startswith(MESSAGES):
        data = {"type": "base64", "media_type": "image/png", "data": source.partition(",")[2]}
        given = data if source.startswith("data:") else {"type": "url", "url": source}
        part = {"type": "image", "source": given}
    return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "Hi"}]}]}


def test_every_route_gives_transformers_answer(seeing, vision_model):
    original = vision_model()
    source = url(picture(0))
    prompt, answer = original.answer(asking(picture(0), "Hi"), **OPTIONS)
    replies = [
        seeing.http.post(p, json=body(p, source)).json() for p in (CHAT, RESPONSES, MESSAGES)
    ]
    assert [
        replies[0]["choices"][0]["message"]["content"],
        replies[1]["output"][0]["content"][0]["text"],
        replies[2]["content"][0]["text"],
    ] == [original.processor.decode(answer, skip_special_tokens=True)] * 3
    assert seeing.http.post("/tokenize", json=body(CHAT, source)).json()["tokens"] == prompt
    counted = seeing.http.post(f"{MESSAGES}/count_tokens", json=body(MESSAGES, source))
    assert counted.json() == {"input_tokens": len(prompt)}


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, "/tokenize"])
def test_no_file_is_opened_and_no_url_fetched(path, seeing, tmp_path):
    picture(0).save(tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for source in str(tmp_path / "a.png"), f"file://{tmp_path}/a.png", address:
            response = seeing.http.post(path, json=body(path, source))
            assert response.status_code == 400 and "data:image/png;base64" in response.text
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_photo_may_be_larger_than_a_body_of_text(seeing, served):
    large = body(CHAT, url(file_bytes(picture(0, 1400, 1200), "BMP")))
    assert seeing.http.post(CHAT, json=large).status_code == 200
    small = served.http.post(CHAT, json=body(CHAT, url(picture(0))))
    assert small.status_code == 400 and "cannot be given images" in small.text
    damaged = seeing.http.post(CHAT, json=body(CHAT, url(file_bytes(picture(0))[:-40])))
    assert damaged.status_code == 400 and "cut short" in damaged.text


def test_a_tools_screenshot_reaches_the_model(seeing):
    image = body(MESSAGES, url(picture(0)))["messages"][0]["content"][0]
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
    messages = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result, {"type": "text", "text": "Well?"}]},
    ]
    tools = [{"name": "look", "input_schema": {"type": "object"}}]
    request, text = seeing.prompt_of({"messages": messages, "tools": tools}, MESSAGES)
    assert len(request.images.items) == 1 and text.index("<image>") < text.index("Well?")


def test_only_base64_may_make_a_body_large(seeing):
    response = seeing.http.post(CHAT, content=b'{"messages": [' + b"[]," * 2_000_000 + b"[]]}")
    assert response.status_code == 413 and "beside its images" in response.text


def test_a_large_body_holds_more_places_until_its_last_choice_ends():
    places = Places()
    releases = [places.take(0, 2, 25 << 20) for _ in range(MAX_QUEUE // 8)]
    releases[0](1)
    with pytest.raises(ApiError, match="queue"):
        places.take(0, 2, 1)
    releases[0](1)
    releases[0](0)
    places.take(0, 8, 1)
    with pytest.raises(ApiError, match="queue"):
        places.take(0, 1, 1)
