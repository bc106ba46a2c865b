"""Holds the model that a server has, with its names and its dialect."""

import json
from collections.abc import Sequence
from pathlib import Path

from drafthead.inference.core.engine_core import EngineCore
from drafthead.serving.protocol import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES, ApiError
from drafthead.targets.chat.dialects import Dialect, find_dialect
from drafthead.targets.vision.loading import reads_images


class ServedModel:
    """`max_tokens` is for requests that set no limit, and the first of the `names` is the id."""

    def __init__(
        self,
        core: EngineCore,
        max_tokens: int | None = None,
        names: Sequence[str] = (),
        dialect: Dialect | None = None,
    ) -> None:
        target = core.target
        self.core = core
        self.target = target
        self.max_tokens = max_tokens
        self.max_length = min(target.context, core.kv_cache_manager.max_length)
        self.max_body_bytes = MAX_BODY_BYTES_WITH_IMAGES if reads_images(target) else MAX_BODY_BYTES
        self.dialect = find_dialect(target, dialect)
        path = Path(target.name)
        short = path.name.removesuffix(".gguf")
        is_short = path.is_absolute() or path.suffix == ".gguf"
        self.id = names[0] if names else short if is_short else target.name
        self._names = {*names, target.name, path.name, short}

        # Special tokens are left out of an answer's text, unless the dialect needs them.
        syntax = self.dialect.syntax.model_dump() if self.dialect.syntax else None
        markers = json.dumps([self.dialect.response_template["fields"], syntax], ensure_ascii=False)
        markers = markers.replace("\\", "")
        self.has_special_markers = any(
            token.special and id not in target.eos_ids and token.content in markers
            for id, token in target.tokenizer.added_tokens_decoder.items()
        )

    def check_name(self, name: str | None) -> None:
        # The last part of a path, so that a model may be named as it was on the command line.
        if name is not None and not {name, Path(name).name} & self._names:
            problem = (
                f"this server has only the model {self.id}. --served-model-name gives it others."
            )
            raise ApiError(404, problem, "model", "model_not_found")
