"""Options that several commands share."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from drafthead._console import note
from drafthead._errors import DraftheadError

if TYPE_CHECKING:
    from drafthead.inference import Engine
    from drafthead.inference.rows import Request
    from drafthead.targets.target import Target


def add_engine_options(parser: ArgumentParser, max_new_tokens: int) -> None:
    add = parser.add_argument
    add("--head", help="a folder, a hub id, or smollm2-135m (the default unless --target is given)")
    add("--target", metavar="MODEL", help="the model, if not the head's own")
    add("--draft-model", metavar="MODEL", help="draft with a smaller model instead of a head")
    add("--dtype", help="float32, bfloat16 or float16 (default: float32 on a CPU, half precision elsewhere)")
    add("--device", help="such as cpu or cuda:1 (default: the best there is)")
    add("--tree-nodes", type=int, metavar="N", help="size of the draft tree, root included (default: tuned)")
    add("--no-lookup", dest="lookup", action="store_false", help="draft with the head alone, without text lookup")
    add("--fixed-tree", action="store_true", help="draft one calibrated shape, not a tree grown at each step")
    add(
        "--acceptance", choices=["match", "ratio", "typical"], default="match", help="typical is LOSSY (default: match)"
    )
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")
    add("--max-new-tokens", type=int, default=max_new_tokens, metavar="N", help="default: %(default)s")


def load_engine(arguments: Namespace) -> Engine:
    from drafthead.heads.checkpoint import SHIPPED
    from drafthead.inference import Engine

    return Engine.from_pretrained(
        arguments.head or (None if arguments.target or arguments.draft_model else SHIPPED),
        arguments.target,
        arguments.dtype,
        arguments.device,
        arguments.tree_nodes,
        arguments.lookup,
        fixed_tree=arguments.fixed_tree,
        draft_model=arguments.draft_model,
        acceptance=arguments.acceptance,
        trust_remote_code=arguments.trust_remote_code,
    )


def add_prompt_options(parser: ArgumentParser) -> None:
    parser.add_argument("--prompts", metavar="FILE", help="any file that train --data takes (default: built-in ones)")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth row, from the first")
    parser.add_argument("--column", action="append", default=[], metavar="FIELD=NAME", help="such as prompt=body")
    parser.add_argument("--encoding", help="of the prompts, if it is not a Unicode one")


class Workload:
    """The first turn of each chosen row. The file is read at once, so that a bad one fails before a model loads."""

    # Spec-Bench counts these MT-Bench categories as one task.
    _MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")

    def __init__(self, arguments: Namespace) -> None:
        from drafthead.training.data.files import read_rows
        from drafthead.training.data.options import Source

        if arguments.every < 1:
            raise DraftheadError(f"--every must be at least 1, not {arguments.every}.")
        if not all("=" in pair for pair in arguments.column):
            raise DraftheadError("--column takes a field and the column that holds it, as in prompt=body.")
        columns = dict(pair.split("=", 1) for pair in arguments.column)
        source = arguments.prompts and Source(arguments.prompts, columns=columns, encoding=arguments.encoding)
        self.rows, self.every = read_rows(source) if source else [], arguments.every

    def requests(self, target: Target, max_new_tokens: int, seed: int = 0) -> tuple[list[str], list[Request]]:
        """With the task of each."""
        from drafthead.evaluation.prompts import builtin_prompts
        from drafthead.inference.rows import make_requests
        from drafthead.training.data.sources import row_prompts

        merged = self._MT_BENCH if {row.task for row in self.rows}.issuperset(self._MT_BENCH) else ()
        prompts = [] if self.rows else builtin_prompts(target)[:: self.every]
        for row in self.rows[:: self.every]:
            task = "mt_bench" if row.task in merged else row.task or "all"
            prompts.append((task, row_prompts(row, target)[0]))
        note(f"{len(prompts)} prompts on {target.name}")
        return [task for task, _ in prompts], make_requests(target, [ids for _, ids in prompts], max_new_tokens, seed)
