"""Reads chats from a file of prompts, for the benchmarks of the server."""

import random
from typing import Any

from drafthead.training.data.generation.turns import history
from drafthead.training.data.options import Source
from drafthead.training.data.readers.files import read_rows

Chat = list[dict[str, Any]]


def read_chats(path: str) -> list[Chat]:
    """Returns the first turn of each row, once, in an order that is shuffled but fixed."""
    chats = [history(row, []) for row in read_rows(Source(path))]
    distinct = list({repr(chat): chat for chat in chats}.values())
    random.Random(0).shuffle(distinct)
    return distinct
