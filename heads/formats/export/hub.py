"""Uploads an export, when the user asks for that."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from drafthead.heads.formats.origin import ORIGIN, Origin
from drafthead.utils.errors import DraftheadError, first_line
from drafthead.utils.hub import hub_problem


def check_repository(repository: str) -> None:
    try:
        validate_repo_id(repository)
    except HFValidationError as error:
        raise DraftheadError(
            f"--push-to-hub takes a name such as user/head: {first_line(error)}"
        ) from error


def push(folder: Path, repository: str, private: bool) -> str:
    """Uploads the export's own files and no others, and returns the repository's address."""
    files = [*Origin.read(folder / ORIGIN).files, ORIGIN]
    api = huggingface_hub.HfApi()
    try:
        address = api.create_repo(repository, private=private or None, exist_ok=True)
        api.upload_folder(repo_id=address.repo_id, folder_path=folder, allow_patterns=files)
    except Exception as error:  # the hub's client raises its own errors, and its HTTP library's
        raise DraftheadError(
            f"the export is complete in {folder}, but the upload to {repository} failed: {hub_problem(error)}\n"
            "Check the name, and that `hf auth login` has a token that may write."
        ) from error
    return str(address)
