"""Draws the long prompts of a data file as pages, and writes rows that ask for their transcripts.

`drafthead bench --prompts OUT/pages.jsonl` then measures on text that no head was trained on.
"""

import json
import random
from argparse import ArgumentParser
from pathlib import Path

from drafthead.training.data.generation.pages import draw_page
from drafthead.training.data.readers.files import read_rows

parser = ArgumentParser(description=__doc__)
parser.add_argument("--prompts", required=True, metavar="FILE")
parser.add_argument("--out", required=True, type=Path)
parser.add_argument("--pages", type=int, default=16)
parser.add_argument("--words", type=int, default=150, help="on each page")
arguments = parser.parse_args()

texts = [row.messages[0]["content"].split() for row in read_rows(arguments.prompts)]
# The first word may be an instruction, such as "Summarize:".
texts = [words[1 : 1 + arguments.words] for words in texts if len(words) > arguments.words]
if len(texts) < arguments.pages:
    parser.error(f"only {len(texts)} prompts have more than {arguments.words} words")
rng = random.Random(0)
arguments.out.mkdir(parents=True, exist_ok=True)
with (arguments.out / "pages.jsonl").open("w") as rows:
    for number, words in enumerate(rng.sample(texts, arguments.pages)):
        draw_page(" ".join(words), rng).save(arguments.out / f"{number}.png")
        print(json.dumps({"prompt": "Transcribe this page.", "image": f"{number}.png"}), file=rows)
