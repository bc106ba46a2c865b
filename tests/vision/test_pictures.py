"""Pictures as people have them give what transformers' loader gives, and bad ones a named cause."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from transformers.image_utils import load_image

from drafthead.inference import Engine
from drafthead.targets.chat.messages import checked, joined_content
from drafthead.targets.chat.template import Template
from drafthead.targets.vision.pictures import MAX_BYTES, MAX_IMAGES, Picture
from drafthead.utils.errors import DraftheadError
from tiny_vision import asking, file_bytes, picture, url

PNG = file_bytes(picture(0))


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_bytes(picture(0), "JPEG", exif=exif)


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def see_through():
    image = picture(0)
    image.putalpha(picture(1).convert("L"))
    return image


GOOD = {
    "turned": turned(),
    "alpha": file_bytes(see_through()),
    "palette": file_bytes(picture(0).convert("P"), transparency=0),
    "grey": file_bytes(picture(0).convert("L")),
    "black and white": file_bytes(picture(0).convert("1"), "TIFF"),
    "cmyk": file_bytes(picture(0).convert("CMYK"), "JPEG"),
    "camera": file_bytes(picture(0), "MPO", save_all=True, append_images=[picture(1)]),
    **{name: file_bytes(picture(0), name) for name in ("WEBP", "GIF", "BMP")},
}


@pytest.mark.parametrize("name", GOOD)
def test_each_form_of_a_picture_gives_transformers_pixels(name, tmp_path):
    path = tmp_path / "any name.bin"
    path.write_bytes(GOOD[name])
    expected = load_image(str(path))
    assert expected.size == ((28, 40) if name == "turned" else (40, 28))
    wrapped = f"data:image/png;base64,{base64.encodebytes(GOOD[name]).decode()}"
    unpadded = f"data:;base64,{base64.urlsafe_b64encode(GOOD[name]).decode().rstrip('=')}"
    with Image.open(path) as opened:
        for source in path, str(path), url(GOOD[name]), wrapped, unpadded, opened:
            image = Picture(source, "it").decoded()
            assert (image.size, image.tobytes()) == (expected.size, expected.tobytes())


@pytest.fixture(scope="module")
def engine(vision_model):
    return Engine.from_pretrained("lookup", vision_model().folder, device="cpu")


BAD = {
    "cut short or damaged": PNG[:-40],
    "is cut short": turned()[:-60],
    "none of the formats PNG, JPEG.*%PDF": b"%PDF-1.7",
    "none of the formats": file_bytes(picture(0), "PPM"),
    "begins with b''": b"",
    "9,000 by 9,000, which is more pixels than the limit": claiming(9000, 9000),
    "more pixels than the limit of 64,000,000": claiming(50_000, 50_000),
    "larger than the limit of 24 MiB": PNG + bytes(MAX_BYTES),
    "several pages": file_bytes(picture(0), "TIFF", save_all=True, append_images=[picture(1)]),
    "at most 200 times": file_bytes(picture(0, 1, 300)),
    "more than 8 bits": file_bytes(Image.new("I;16", (8, 8), 9000)),
    "and is a ndarray": np.zeros((8, 8, 3)),
    "not valid base64": "data:image/png;base64,A",
    "nothing is fetched": "http://127.0.0.1:9/a.png",
    "cannot read .*missing.png.*No such file": "missing.png",
    "and is nothing": None,
    "and is a list": [1, 2],
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_image_is_refused_before_the_call_returns(cause, engine):
    messages = [{"role": "user", "content": [picture(0), {"type": "image", "image": BAD[cause]}]}]
    with pytest.raises(DraftheadError, match=cause) as refusal:
        engine.stream(messages)
    assert "image 2 of message 0" in str(refusal.value)


def test_too_many_images_and_images_in_the_wrong_place(engine, chat_model):
    for messages, cause in [
        (asking(*[picture(0)] * (MAX_IMAGES + 1)), "33 images, and the limit is 32"),
        (asking(*[picture(0)] * MAX_IMAGES), "tokens in its first .* images, which leaves no room"),
        ([asking(picture(0))[0] | {"role": "system"}], "only the user or a tool"),
    ]:
        with pytest.raises(DraftheadError, match=cause):
            engine.stream(messages)
    with pytest.raises(DraftheadError, match="cannot be given images: it is a llama model"):
        Engine.from_pretrained("lookup", chat_model).stream(asking(picture(0)))


def test_a_template_that_leaves_an_image_out_is_refused(vision_model):
    engine = Engine.from_pretrained("lookup", vision_model().folder, device="cpu")
    engine.tokenizer.chat_template = engine.tokenizer.chat_template.replace("<image>", "")
    with pytest.raises(DraftheadError, match="prints 0 places for the messages' 1 images"):
        engine.stream(asking(picture(0), "Hello"))


def test_a_tools_images_are_seen_and_joined_texts_keep_their_gap(engine):
    template = Template(engine._core.target)
    for parts in [picture(0)], [{"type": "image", "image": PNG}, "a"], [picture(0), {"text": "a"}]:
        assert template.read([{"role": "tool", "content": parts}]).images
    (message,) = checked(asking(picture(0), "12"))
    assert joined_content(message, "\n\n", "34")[1:] == [{"type": "text", "text": "12\n\n34"}]


def test_a_file_that_changes_while_its_request_waits(engine, vision_model, tmp_path):
    path = tmp_path / "a.png"
    picture(5).save(path)
    chunks = engine.stream([asking(path, "?"), asking(picture(6))], 12)
    picture(7).save(path)
    tokens = [chunk.token_id for chunk in chunks if chunk.index == 0]
    assert tokens == vision_model().answer(asking(picture(5), "?"))[1]


def test_generate_and_chat_take_images(cli, vision_model, tmp_path, monkeypatch):
    original = vision_model()
    first, second = tmp_path / "a.png", tmp_path / "b c.png"
    picture(0).save(first)
    picture(1).save(second)
    words = "--target", original.folder, "--image", first, "--max-new-tokens", 12
    asked = []
    stream = Engine.stream
    monkeypatch.setattr(
        Engine, "stream", lambda *a, **k: (asked.append(list(stream(*a, **k))), asked[-1])[1]
    )
    assert cli("generate", "Hi", *words, "--processor-option", "do_image_splitting=false")[0] == 0
    expected = original.answer(asking(picture(0), "Hi"), do_image_splitting=False)[1]
    assert asked[0][-1].completion.token_ids == expected

    monkeypatch.setattr("sys.stdin", io.StringIO(f"Hi\n/image '{second}'\nAnd?\n"))
    assert cli("chat", *words)[0] == 0
    answer = {"role": "assistant", "content": asked[1][-1].completion.text}
    turns = [*asking(picture(0), "Hi"), answer, *asking(picture(1), "And?")]
    assert asked[2][-1].completion.token_ids == original.answer(turns)[1]

    status, _, remarks = cli("generate", "Hi", "--image", tmp_path / "none.png")
    assert status == 1 and "none.png" in remarks and "No such file" in remarks
