"""A hub on localhost that serves folders, through the endpoints that huggingface_hub
downloads by.
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import transformers.utils.hub
from huggingface_hub import constants

INFO = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(.*))?")
FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        path = urlsplit(self.path).path
        info, file = INFO.fullmatch(path), FILE.fullmatch(path)
        repository = (info or file)[1] if info or file else None
        if repository == "owner/gated":
            return self.reply(
                401, X_Error_Code="GatedRepo", X_Error_Message="Access is restricted."
            )
        if repository not in self.server.repositories:
            return self.reply(401, X_Error_Code="RepoNotFound")
        revisions = self.server.repositories[repository]
        revisions = revisions | {commit_of(folder): folder for folder in revisions.values()}
        folder = revisions.get(unquote(info[3] or "main" if info else file[2]))
        if folder is None:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        commit = commit_of(folder)
        if info and info[2] == "tree":
            listed = Path(folder, unquote(info[4]).strip("/")).rglob("*")
            entries = [
                {
                    "type": "file",
                    "path": str(path.relative_to(folder)),
                    "size": path.stat().st_size,
                    "oid": commit,
                }
                for path in listed
                if path.is_file()
            ]
            return self.reply(200, json.dumps(entries).encode())
        if info:
            return self.reply(200, json.dumps({"id": repository, "sha": commit}).encode())
        stored = Path(folder, unquote(file[3]))
        if not stored.is_file():
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        body = stored.read_bytes()
        return self.reply(200, body, X_Repo_Commit=commit, ETag=hashlib.sha1(body).hexdigest())

    do_HEAD = do_GET


@contextmanager
def serving(repositories, cache):
    """`repositories` is {id: {revision: folder}}. owner/gated is always there, and refuses."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repositories = repositories
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    with server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "ENDPOINT", address)
        patch.setattr(
            constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            address + "/{repo_id}/resolve/{revision}/{filename}",
        )
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        patch.setattr(transformers.utils.hub, "_hf_api", None)  # a client keeps its first endpoint
        try:
            yield server
        finally:
            server.shutdown()
