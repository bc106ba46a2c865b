"""Options that several commands share."""

from __future__ import annotations

import gc
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from drafthead.heads.names import AUTO, LOOKUP, NONE, SHIPPED, check_head_name
from drafthead.utils.console import note
from drafthead.utils.errors import DraftheadError

if TYPE_CHECKING:
    from drafthead.inference.core.engine_core import EngineCore
    from drafthead.inference.request import Request
    from drafthead.targets.target import Target


def add_processor_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--processor-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set how images are prepared, as in do_image_splitting=false; may be repeated",
    )


def add_engine_options(parser: ArgumentParser, max_new_tokens: int | None) -> None:
    add = parser.add_argument
    add(
        "--head",
        help="a folder, a hub id, smollm2-135m, smollm2-1.7b, target-mtp, lookup, auto, or none "
        "for plain decoding (default: auto with a --target, else smollm2-135m)",
    )
    add(
        "--target",
        metavar="MODEL",
        help="the model or GGUF file, if not the head's own; auto then takes a shipped head "
        "that matches it, else its own MTP module, else lookup",
    )
    add(
        "--tokenizer", metavar="MODEL", help="take this model's tokenizer, and not the target's own"
    )
    add(
        "--draft-model",
        metavar="MODEL",
        help="draft with a smaller model of the same tokenizer, in place of a head",
    )
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="the target's precision (default: float32 on a CPU, else half precision)",
    )
    add(
        "--quantize",
        choices=["int8", "int4"],
        help="quantize the target, on a CPU; this changes its output",
    )
    add(
        "--device",
        help="where to run, such as cpu or cuda:1 (default: CUDA, then MPS, then the CPU)",
    )
    add(
        "--tree-nodes",
        type=int,
        metavar="N",
        help="always draft trees of this size, root included, up to 512 (default: tuned)",
    )
    add(
        "--no-lookup",
        dest="lookup",
        action="store_false",
        help="draft with the head alone, without prompt lookup",
    )
    add(
        "--fixed-tree",
        action="store_true",
        help="draft the one shape that did best in training, without lookup",
    )
    add(
        "--acceptance",
        choices=["match", "ratio", "typical"],
        default="match",
        help="the acceptance rule; typical is LOSSY (default: match)",
    )
    add(
        "--max-batch-size",
        type=int,
        metavar="N",
        help="requests that run at once (default: 16 on a CPU, else 32)",
    )
    add(
        "--kv-cache-tokens",
        type=int,
        metavar="N",
        help="the size of the KV cache, at least 256 (default: a quarter of the memory, "
        "or up to half of what a GPU has free)",
    )
    add_processor_option(parser)
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")
    add(
        "--max-new-tokens",
        type=int,
        default=max_new_tokens,
        metavar="N",
        help=f"the longest answer (default: {max_new_tokens or 'what the context leaves'})",
    )


def head_name(arguments: Namespace) -> str | None:
    default = AUTO if arguments.target else SHIPPED
    return arguments.head or (None if arguments.draft_model else default)


def _import_engine() -> None:
    """Imports the engine and its libraries, and keeps the garbage collector off all that they make.

    It would go through those objects again and again, and at exit, to find nothing.
    """
    if "torch" in sys.modules:  # there may be a model by now, whose garbage must stay collectable
        return
    gc.disable()
    try:
        import drafthead.inference
        import drafthead.targets.loading.libraries  # noqa: F401

        gc.freeze()
    finally:
        gc.enable()


def announce_loading(arguments: Namespace) -> None:
    """Refuses a mistyped head, and says what is about to load, and only then imports the engine."""
    names = [head_name(arguments), *getattr(arguments, "against_heads", ())]
    for name in filter(None, names):
        check_head_name(name)
    head = names[0] and f"the head {names[0]}"
    is_stored = names[0] not in (AUTO, LOOKUP, NONE)
    parts = [arguments.target, arguments.draft_model, head if is_stored else None]
    note(f"loading {' and '.join(filter(None, parts)) or head}")
    _import_engine()


def processor_kwargs(arguments: Namespace) -> dict[str, Any]:
    from drafthead.utils.schema import assign, parse_pairs

    pairs = getattr(arguments, "processor_option", [])
    if not all("=" in pair for pair in pairs):
        raise DraftheadError("--processor-option takes KEY=VALUE, as in do_image_splitting=false.")
    return assign({}, parse_pairs(pairs))


def load_engine_core(arguments: Namespace) -> EngineCore:
    from drafthead.inference.loading import EngineArgs, load_core

    names = {field.name for field in fields(EngineArgs)}
    values = {name: value for name, value in vars(arguments).items() if name in names}
    values |= {"head": head_name(arguments), "processor_kwargs": processor_kwargs(arguments)}
    return load_core(**values)


def add_prompt_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--prompts",
        metavar="FILE",
        help="take each row's first turn from this data file (default: eight built-in prompts)",
    )
    parser.add_argument(
        "--every", type=int, default=1, metavar="N", help="take every Nth row, from the first"
    )
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="FIELD=NAME",
        help="name a field's column, as in prompt=body",
    )
    parser.add_argument(
        "--image-folder", metavar="DIR", help="where the rows' images are, if not beside the file"
    )
    parser.add_argument("--encoding", help="the file's encoding, if it is not Unicode")


class Workload:
    """The first turn of each chosen row.

    The file is read at once, so that a bad one fails before a model loads.
    """

    # Spec-Bench counts these MT-Bench categories as one task.
    _MT_BENCH = (
        "writing",
        "roleplay",
        "reasoning",
        "math",
        "coding",
        "extraction",
        "stem",
        "humanities",
    )

    def __init__(self, arguments: Namespace) -> None:
        from drafthead.training.data.options import Source
        from drafthead.training.data.readers.files import read_rows

        if arguments.every < 1:
            raise DraftheadError(f"--every must be at least 1, not {arguments.every}.")
        if not all("=" in pair for pair in arguments.column):
            raise DraftheadError(
                "--column takes a field and the column that holds it, as in prompt=body."
            )
        columns = dict(pair.split("=", 1) for pair in arguments.column)
        source = arguments.prompts and Source(
            arguments.prompts, columns=columns, encoding=arguments.encoding
        )
        try:
            self.rows = read_rows(source, arguments.image_folder) if source else []
        except DraftheadError as error:  # the reader advises recipe keys, and here they are flags
            message = (
                str(error)
                .replace("data.columns.", "--column ")
                .replace("data.encoding", "--encoding")
                .replace("data.image_folder", "--image-folder")
                .replace(", or to train on the text alone set data.drop_media=true", "")
            )
            raise DraftheadError(message) from error
        self.every = arguments.every
        self._processor_kwargs = processor_kwargs(arguments)

    def _tasks(self) -> list[str]:
        """Returns each row's task. Names that differ only in case or spacing count as the first."""
        names = [" ".join((row.task or "").split()) or "all" for row in self.rows]
        spellings = {name.casefold(): name for name in reversed(names)} | {"all": "all"}
        if spellings.keys() >= set(self._MT_BENCH):
            spellings |= dict.fromkeys(self._MT_BENCH, "mt_bench")
        return [spellings[name.casefold()] for name in names]

    def requests(
        self, target: Target, max_new_tokens: int, temperature: float = 0, seed: int = 0
    ) -> tuple[list[str], list[Request]]:
        """Returns each prompt's task, and its request."""
        from drafthead.evaluation.prompts import builtin_prompts
        from drafthead.inference.arguments import fit_context, sampling_params
        from drafthead.inference.request import Request
        from drafthead.targets.chat.template import Template
        from drafthead.targets.vision.images import EncodedPrompt
        from drafthead.training.data.generation.sources import row_prompt

        if self.rows:
            rows = self.rows[:: self.every]
            if target.has_template and any(row.text is not None for row in rows):
                note(
                    "Plain text is continued without the chat template. For questions, use a prompt column."
                )
            tasks = self._tasks()[:: self.every]
            template = Template(target, None, self._processor_kwargs)
            prompts = [row_prompt(row, template) for row in rows]
            labels = [f"{row.place}: the prompt" for row in rows]
        else:
            builtin = builtin_prompts(target)[:: self.every]
            tasks = [task for task, _ in builtin]
            prompts = [EncodedPrompt(prompt) for _, prompt in builtin]
            labels = ["a built-in prompt"] * len(builtin)
        note(f"{len(prompts)} prompts on {target.name}")
        all_params = sampling_params(
            target, len(prompts), max_new_tokens, seed, temperature=temperature
        )
        requests = []
        for id, (prompt, images) in enumerate(prompts):
            request = Request(id, tuple(prompt), all_params[id], images=images)
            requests.append(fit_context(target, request, labels[id]))
            Template(target).encode(prompt)  # refuses ids that the target lacks
        return tasks, requests
