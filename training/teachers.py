"""Opens the teacher and the writer that a recipe asks for."""

from typing import TYPE_CHECKING

from drafthead.targets.backends.select import choose_backend
from drafthead.targets.chat.control_tokens import extends
from drafthead.targets.loading.auto import open_target
from drafthead.targets.loading.sharding import lockstep
from drafthead.targets.loading.tables import TablesOnlyTarget
from drafthead.targets.target import Target
from drafthead.training.data.generation.local_teacher import LocalTeacher
from drafthead.training.data.generation.teacher import Teacher
from drafthead.training.data.generation.writers import ModelWriter, ServerWriter, Writer
from drafthead.training.processes import say
from drafthead.training.recipe import Recipe
from drafthead.training.run_folder import RunFolder
from drafthead.training.vllm.launch import serve_command
from drafthead.utils.errors import DraftheadError

if TYPE_CHECKING:
    from drafthead.training.data.generation.servers import Servers


def _local(target: Target, recipe: Recipe, batch_size: int) -> LocalTeacher:
    data = recipe.data
    assert data.max_length
    with lockstep(target):
        backend = choose_backend(target)
    return LocalTeacher(backend, (), batch_size, min(data.max_length, target.context))


def open_teacher(
    target: Target, recipe: Recipe, batch_size: int, processes: int, folder: RunFolder
) -> Teacher:
    if not isinstance(target, TablesOnlyTarget):
        return _local(target, recipe, batch_size)
    from drafthead.training.vllm.teacher import VllmTeacher  # it imports openai

    say(f"start the teacher with:\n{serve_command(recipe, target)}")
    teacher = VllmTeacher(target, recipe, processes)
    if not folder.checkpoint.exists():  # after that, all states may be on the disk
        teacher.connect()
    return teacher


def open_writer(
    teacher: Teacher, recipe: Recipe, batch_size: int, servers: "Servers | None"
) -> Writer:
    if servers:
        return ServerWriter(teacher, servers)
    if not (name := recipe.data.writer):
        return Writer(teacher)
    target = teacher.target
    small = open_target(
        name, target.dtype, target.device, quantize="int8" if recipe.quantize else None
    )
    tokenizers = target.tokenizer, small.tokenizer
    is_same = extends(*tokenizers) if all(tokenizers) else not any(tokenizers)
    if not is_same or small.vocab_size > target.vocab_size:
        raise DraftheadError(f"data.writer {name} has another tokenizer than {target.name}.")
    return ModelWriter(teacher, _local(small, recipe, batch_size))
