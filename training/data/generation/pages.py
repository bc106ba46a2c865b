"""Draws text as pages, and asks the target about them: images to train on, with no data set."""

import math
import random
import re

from PIL import Image, ImageDraw, ImageFont

from drafthead.targets.chat.template import Template
from drafthead.targets.vision.images import EncodedPrompt
from drafthead.targets.vision.pictures import Picture
from drafthead.training.data.generation.prompts import Continue, write_passages

_REQUESTS = (
    "Transcribe the text in this image.",
    "Transcribe this page.",
    "Can you transcribe the text from this document?",
    "What is written in this image?",
    "Summarize this page.",
    "Extract the text from the image.",
    "Read this document, and give its text word for word.",
    "Convert this page to plain text.",
)
_PAGE_USES = 3  # encoding a page costs more than an answer does, so several prompts share it
_PAGE_TOKENS = 160  # at most
_SIZE = 1024  # pixels, of a page's longer side
_LINE_HEIGHT = 1.25  # as a multiple of the font's size


def _lines(text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> list[str]:
    lines = []
    for paragraph in re.split(r"\s*\n\s*", text.strip()):
        lines.append("")
        for word in paragraph.split():
            if lines[-1] and font.getlength(f"{lines[-1]} {word}") > width:
                lines.append("")
            lines[-1] = f"{lines[-1]} {word}".strip()
    return lines


def draw_page(text: str, rng: random.Random) -> Image.Image:
    """Sets a text in the largest type that lets it fit, in pillow's own font."""
    width = round(_SIZE * rng.uniform(0.8, 1))
    margin = rng.randint(20, 50)
    for size in range(rng.randint(40, 52), 11, -2):
        font = ImageFont.load_default(size)
        lines = _lines(text, font, width - 2 * margin)
        if len(lines) * size * _LINE_HEIGHT <= _SIZE - 2 * margin:
            break
    paper = tuple(rng.randint(235, 255) for _ in range(3))
    ink = tuple(rng.randint(0, 50) for _ in range(3))
    page = Image.new("RGB", (width, _SIZE), paper)
    draw = ImageDraw.Draw(page)
    for number, line in enumerate(lines):
        draw.text((margin, margin + number * size * _LINE_HEIGHT), line, ink, font)
    return page


def page_prompts(
    template: Template, proceed: Continue, count: int, rng: random.Random
) -> list[EncodedPrompt]:
    num_pages = math.ceil(count / _PAGE_USES)
    texts = write_passages(template.target, proceed, num_pages, _PAGE_TOKENS, rng)
    pages = [Picture(draw_page(text, rng), "a page") for text in texts]
    asked = [
        [{"type": "image", "image": page}, request]
        for page in pages
        for request in rng.sample(_REQUESTS, _PAGE_USES)
    ]
    return [template.prompt([{"role": "user", "content": parts}]) for parts in asked[:count]]
