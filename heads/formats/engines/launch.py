"""Writes the commands that serve an export in each engine, and the steps that come first."""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from drafthead.heads.base import Head
from drafthead.heads.formats.layouts.mtp_families import MIMO, family_of
from drafthead.heads.formats.layouts.published import BLOCK_KINDS
from drafthead.heads.formats.origin import is_local
from drafthead.heads.source import GGUF, TOKEN_MAP
from drafthead.targets.loading.stored_files import is_adapter
from drafthead.targets.target import Target
from drafthead.utils.hub import Location


def draft_tokens(head: Head) -> int:
    """Returns the length of the chain that the launch commands ask for."""
    return head.max_depth or 3


def method(head: Head) -> str:
    """Returns the engines' name for the head's kind. They run DFlash 2 as DFlash."""
    return "dflash" if head.config.kind == "dflash2" else head.config.kind


def _short_name(location: Location) -> str:
    return PurePath(location.repository).name


def _location(name: str) -> Location:
    return Location(name, local=True) if is_local(name) else Location.parse(name)


def name_in_configs(target: Target) -> str:
    """Returns the target's name in an export's config. A folder's is relative to the engine."""
    location = _location(target.name)
    if is_adapter(target):
        return f"{_short_name(location)}-merged"
    if location.local or location.subfolder:
        return str(PurePath(_short_name(location), location.subfolder))
    return location.repository


@dataclass
class _Script:
    """Names the target and the head as an engine takes them, and collects the steps for that."""

    target: Target
    head: Location
    public: bool  # for readers on other machines, to whom our paths mean nothing
    steps: list[str] = field(default_factory=list)

    def _located(self, name: str) -> Location:
        location = _location(name)
        if location.local and self.public:
            return Location(f"path/to/{_short_name(location)}", local=True)
        return location

    def folder(self, location: Location) -> str:
        """Returns a local folder with the location's files, and adds any step to download it."""
        if location.local:
            return location.repository
        words = ["hf", "download", location.repository]
        if location.revision:
            words += ["--revision", location.revision]
        if location.subfolder:
            words += ["--include", f"{location.subfolder}/*"]
        self.steps.append(shlex.join([*words, "--local-dir", _short_name(location)]))
        return str(PurePath(_short_name(location), location.subfolder))

    def _loadable(self, location: Location) -> str:
        """Returns a name that `from_pretrained` takes with no other argument."""
        return (
            self.folder(location)
            if location.subfolder or location.revision
            else location.repository
        )

    def _merged(self, adapter: Location) -> Location:
        """Adds the step that merges the adapter, and returns the merged model's folder.

        The merge is in float32, like ours: half precision would round much of an adapter away.
        """
        merged = name_in_configs(self.target)
        source = json.dumps(self._loadable(adapter))
        code = [
            "import peft, torch, transformers",
            f'model = peft.AutoPeftModelForCausalLM.from_pretrained({source}, dtype="float32")',
        ]
        if self.target.output_weight is not self.target.embedding.weight:
            # If the base model ties the two, a merge into one would change both.
            code += [
                "output = model.get_output_embeddings()",
                'output = getattr(output, "base_layer", output)',
                "output.weight = torch.nn.Parameter(output.weight.clone())",
                "model.config.tie_word_embeddings = False",
            ]
        code.append(f"model.merge_and_unload().save_pretrained({json.dumps(merged)})")
        if self.target.tokenizer is not None:
            # It is the adapter's own, or else that of the base model.
            own = self._located(self.target.tokenizer.name_or_path)
            source = json.dumps(
                self._loadable(adapter if own.repository == adapter.repository else own)
            )
            code.append(
                f"transformers.AutoTokenizer.from_pretrained({source})"
                f".save_pretrained({json.dumps(merged)})"
            )
        self.steps.append(shlex.join(["python", "-c", "; ".join(code)]))
        return Location(merged, local=True)

    def model(self) -> Location:
        """Returns the model to serve, as a folder or a whole repository."""
        location = self._located(self.target.name)
        if is_adapter(self.target):
            return self._merged(location)
        if location.subfolder:
            return Location(self.folder(location), local=True)
        return location

    def model_name(self) -> str:
        return self._loadable(self.model())

    def model_words(self) -> list[str]:
        """Returns the arguments that name the model to vLLM and SGLang."""
        model = self.model()
        return (
            [model.repository, "--revision", model.revision]
            if model.revision
            else [model.repository]
        )


def _holds_model(head: Head, target: Target) -> bool:
    """Says whether the export is a copy of the target with the head in it."""
    return head.config.kind == "mtp" and family_of(target) is not MIMO


def vllm_options(head: Head, target: Target, folder: str) -> dict[str, Any]:
    """Returns the arguments of `vllm serve`, by their names in Python."""
    kind = head.config.kind
    drafting: dict[str, Any] = {
        "method": method(head),
        "model": folder,
        "num_speculative_tokens": draft_tokens(head),
    }
    if _holds_model(head, target):
        del drafting["model"]
        return {"model": folder, "speculative_config": drafting}
    options = {"model": target.name, "speculative_config": drafting}
    if kind == "medusa" and len(head.vocab) < target.vocab_size:
        # vLLM loads the token map, and then reports it missing.
        options["model_loader_extra_config"] = {"enable_weights_track": False}
    if kind == "mtp":
        options["hf_overrides"] = {MIMO.count_key: 1}
    return options


def _served(head: Head, script: _Script) -> list[str]:
    return [script.head.repository] if _holds_model(head, script.target) else script.model_words()


def _vllm(head: Head, script: _Script) -> str:
    options = vllm_options(head, script.target, script.head.repository)
    del options["model"]
    words = ["vllm", "serve", *_served(head, script)]
    for key, value in options.items():
        words += [f"--{key.replace('_', '-')}", json.dumps(value)]
    if head.config.kind == "medusa":
        return f"{shlex.join(words)}  # vLLM 0.32 or older"
    return shlex.join(words)


def _sglang(head: Head, script: _Script) -> str:
    kind = head.config.kind
    options: dict[str, str | int] = {"algorithm": "NEXTN"}
    if kind != "mtp":
        options = {"algorithm": method(head).upper(), "draft-model-path": script.head.repository}
    if kind == "dspark":
        options["dspark-block-size"] = draft_tokens(head)
    if kind not in BLOCK_KINDS:
        options |= {"num-steps": draft_tokens(head), "eagle-topk": 1}
    options["num-draft-tokens"] = draft_tokens(head) + 1
    if kind == "eagle3" and (window := head.layer_window(0)):
        # SGLang ignores the config's window, and its attention counts without the query's own slot.
        options["draft-window-size"] = window - 1
    if kind == "eagle" and len(head.vocab) < script.target.vocab_size:
        options["token-map"] = f"{script.folder(script.head)}/{TOKEN_MAP}"
    words = ["python", "-m", "sglang.launch_server", "--model-path", *_served(head, script)]
    for key, value in options.items():
        words += [f"--speculative-{key}", str(value)]
    return shlex.join(words)


def _llama_cpp(head: Head, script: _Script) -> str:
    model = script.folder(script.model())
    gguf = f"{PurePath(model).name}.gguf"
    converter = shlex.join(["python", "convert_hf_to_gguf.py", model, "--outfile", gguf])
    script.steps.append(f"{converter}  # the script is in llama.cpp's repository")
    words = ["llama-server", "-m", gguf, "-md", f"{script.folder(script.head)}/{GGUF}"]
    words += [
        "--spec-type",
        f"draft-{method(head)}",
        "--spec-draft-n-max",
        str(draft_tokens(head)),
    ]
    return shlex.join(words)


def _eagle(head: Head, script: _Script) -> str:
    paths = f"base_model_path={json.dumps(script.model_name())}, ea_model_path={json.dumps(script.head.repository)}"
    return f"EaModel.from_pretrained({paths}, use_eagle3={head.config.kind == 'eagle3'}).eagenerate(input_ids)"


def _medusa(head: Head, script: _Script) -> str:
    # Its own tree may be deeper than the head.
    chain = [[0] * depth for depth in range(1, draft_tokens(head) + 1)]
    model = f"MedusaModel.from_pretrained({json.dumps(script.head.repository)})"
    call = f"{model}.medusa_generate(input_ids, medusa_choices={chain})"
    if script.model().local:  # it takes the target's name from the head's config
        return f"{call}  # where the folder {json.dumps(name_in_configs(script.target))} lies"
    return call


def _transformers(head: Head, script: _Script) -> str:
    model = f"AutoModelForCausalLM.from_pretrained({json.dumps(script.head.repository)})"
    return f"{model}.generate(input_ids, use_mtp=True)"


_COMMANDS = {
    "vllm": _vllm,
    "speculators": _vllm,
    "sglang": _sglang,
    "llama.cpp": _llama_cpp,
    "eagle": _eagle,
    "medusa": _medusa,
    "transformers": _transformers,
}


def command(engine: str, head: Head, target: Target, export: Location, public: bool = False) -> str:
    """Returns a shell script with one step to a line, the last of which starts the engine."""
    script = _Script(target, export, public)
    last = _COMMANDS[engine](head, script)
    return "\n".join([*dict.fromkeys(script.steps), last])
