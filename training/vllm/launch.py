"""The `vllm serve` command that a recipe needs."""

import json
import shlex
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from drafthead.targets.target import Target
from drafthead.training.recipe import Recipe
from drafthead.utils.errors import DraftheadError
from drafthead.utils.hub import Location

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# If one text comes this near to --max-model-len, vLLM records no state for its whole batch.
SPARE_TOKENS = 4


def layer_ids(recipe: Recipe, target: Target) -> tuple[int, ...]:
    """Returns the recipe's taps as vLLM numbers them, and last the one that logits are made from.

    Of n layers, its id n is the state before the final norm. Taps n and n + 1 both come from that.
    """
    last = target.num_layers
    return (*(tap for tap in recipe.head.taps or () if tap < last), last)


def longest_text(recipe: Recipe, target: Target) -> int:
    assert recipe.data.max_length
    return min(recipe.data.max_length, target.context - SPARE_TOKENS)


def states_folder(recipe: Recipe, target: Target) -> Path:
    """Returns the folder of the server's files. Its name is how a reply shows the server's taps."""
    assert recipe.data.server.states
    name = "-".join(["taps", *map(str, layer_ids(recipe, target))])
    folder = Path(recipe.data.server.states).expanduser().absolute()
    if folder.is_file():
        raise DraftheadError(f"data.server.states must be a folder, and {folder} is a file.")
    return folder if folder.name == name else folder / name


def serve_command(recipe: Recipe, target: Target) -> str:
    """Returns the command for the first server. Any others differ only in their address."""
    address = urlsplit(recipe.data.server.url[0])
    is_here = address.hostname in _LOOPBACK
    location = Location.parse(target.name)
    taps = {"eagle_aux_hidden_state_layer_ids": layer_ids(recipe, target)}
    speculative = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": taps},
    }
    transfer: dict[str, Any] = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": str(states_folder(recipe, target))},
    }
    variables = ""
    if is_here and target.device.type == "cpu" and not torch.cuda.is_available():
        transfer["kv_connector"] = "CpuHiddenStatesConnector"
        transfer["kv_connector_module_path"] = "drafthead_cpu_connector"
        variables = f"PYTHONPATH={shlex.quote(str(Path(__file__).with_name('connector')))} "
    options = {
        "--revision": target.revision,
        "--host": address.hostname if is_here else None,
        "--port": address.port,
        "--max-model-len": longest_text(recipe, target) + SPARE_TOKENS,
        "--speculative-config": json.dumps(speculative),
        "--kv-transfer-config": json.dumps(transfer),
    }
    words = [word for name, value in options.items() if value for word in (name, str(value))]
    return variables + shlex.join(["vllm", "serve", location.repository, *words])
