"""Names of models, heads and data sets: a local path, or `owner/name[/subfolder][@revision]`."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from drafthead.utils.errors import first_line

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class Location:
    repository: str  # a hub id, or an absolute path if `local`
    subfolder: str = ""
    revision: str | None = None  # a branch, a tag or a commit
    local: bool = False

    @classmethod
    def parse(cls, name: str | os.PathLike[str]) -> "Location":
        """Reads a name. A path that exists wins, and what cannot be a hub id is a path too."""
        text = os.fspath(name)
        path = os.path.expanduser(text)
        address, at_sign, revision = text.partition("@")
        parts = address.removesuffix("/").split("/")
        repository = "/".join(parts[:2])
        well_formed = _is_repository(repository) and not {"", ".", ".."} & set(parts)
        if os.path.exists(path) or not well_formed or (at_sign and not revision):
            return cls(os.path.realpath(path), local=True)
        return cls(repository, "/".join(parts[2:]), revision or None)

    def __str__(self) -> str:
        """Returns the name that `parse` reads back."""
        address = f"{self.repository}/{self.subfolder}" if self.subfolder else self.repository
        return f"{address}@{self.revision}" if self.revision else address

    def pinned(self, repo_type: str = "model") -> "Location":
        """Returns it with the commit that its revision stands for, so that all files come from one.

        Offline, that is the cached commit. If there is none to be had, the location is unchanged:
        the download that follows then fails with the better message.
        """
        if self.local:
            return self
        try:
            found = huggingface_hub.resolve_revision(
                self.repository, repo_type=repo_type, revision=self.revision
            )
        except (OSError, errors.RevisionResolutionError):
            return self
        return replace(self, revision=found.resolved)

    def optional_file(self, filename: str) -> Path | None:
        """Returns a file or None. Offline or behind a mirror, a missing one is just out of reach."""
        with suppress(OSError):
            return self.file(filename)
        return None

    def file(self, filename: str, repo_type: str = "model") -> Path | None:
        """Returns a file of this folder, downloaded if need be, or None if it has no such file."""
        if self.local:
            path = Path(self.repository, filename)
            return path if path.is_file() else None
        try:
            cached = huggingface_hub.hf_hub_download(
                self.repository,
                filename,
                subfolder=self.subfolder or None,
                repo_type=repo_type,
                revision=self.revision,
            )
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError:
            # With the hub out of reach, the cache may remember that there is no such file.
            name = f"{self.subfolder}/{filename}".lstrip("/")
            known = huggingface_hub.try_to_load_from_cache(
                self.repository, name, revision=self.revision, repo_type=repo_type
            )
            if known is None:
                raise
            return None
        return Path(cached)


def _is_repository(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def hub_problem(error: BaseException) -> str:
    """Names the cause and the remedy of an error that is the hub's, or has one behind it."""
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__ or cause.__context__
    # The innermost is the most exact: a refusal is often wrapped in "not found in the cache".
    for cause in reversed(causes):
        if problem := _known_problem(cause):
            return problem
    return first_line(error)


def _known_problem(error: BaseException) -> str | None:
    if isinstance(error, errors.GatedRepoError):
        said = f' The hub says: "{error.server_message}"' if error.server_message else ""
        return (
            f"the repository is gated. Ask for access on its page of the hub, and {_LOG_IN}.{said}"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the hub has no such repository, or it is private. Check the name, or {_LOG_IN}."
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such revision. After the @, give a branch, a tag or a commit."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"the hub has no file {error.response.url}."
    if isinstance(error, errors.HfHubHTTPError):
        said = " ".join(str(error).split())
        if error.response.status_code in (401, 403):
            return f"the hub refuses access: {_LOG_IN}. It says: {said}"
        return f"the hub says: {said}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not in the cache, and HF_HUB_OFFLINE is set."
    if isinstance(error, errors.LocalEntryNotFoundError):
        return "it is not in the cache, and the hub is out of reach (or HF_HUB_OFFLINE is set)."
    return None
