"""Decides who may use the server: by the API key, and by the site that a browser names."""

import hmac
import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from fastapi import Request

from drafthead.serving.protocol import ApiError

# Names of this machine that no web site can take for itself.
_LOCAL_NAMES = {"localhost", "host.docker.internal", "host.containers.internal"}


def _host_name(authority: str) -> str:
    try:
        return (urlsplit(f"//{authority}").hostname or "").removesuffix(".")
    except ValueError:
        return authority


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


class Access:
    """Checks requests against the API keys, if there are any, and the names of the server.

    `host` is the name that it listens on. Pages of the `allowed_hosts` may use it from any port.
    Pages of the `origins` may also read its answers, and "*" stands for all.
    """

    def __init__(
        self,
        keys: Iterable[str] = (),
        host: str = "localhost",
        allowed_hosts: Iterable[str] = (),
        origins: Iterable[str] = (),
    ) -> None:
        self.origins = [origin.lower().rstrip("/") for origin in origins]
        self._keys = [key.encode() for key in keys]
        self._allowed = {_host_name(name.rpartition("//")[2]) for name in allowed_hosts} - {""}
        self._names = {*self._allowed, *_LOCAL_NAMES, host.lower(), socket.gethostname().lower()}

    def check_key(self, request: Request) -> int:
        """Returns the index of the request's key, which is 0 on a server without keys."""
        if not self._keys:
            return 0
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        # Headers arrive as Latin-1, so this gives back the client's bytes.
        matches = [
            any(hmac.compare_digest(one.encode("latin-1"), key) for one in given)
            for key in self._keys
        ]
        if not any(matches):
            raise ApiError(401, "the API key is missing or wrong.", code="invalid_api_key")
        return matches.index(True)

    async def check_site(self, request: Request) -> None:
        """Refuses what a web page sends through the user's browser.

        A page of another origin says so in `Origin`. One that has pointed its own name at this
        machine has that name in `Host`, but cannot know a key. Apps and extensions are no pages.
        """
        host = request.headers.get("host", "localhost").lower()
        origin = request.headers.get("origin", "").lower()
        scheme, _, site = origin.rpartition("://")
        is_page = bool(origin) and scheme in ("http", "https", "file", "")
        is_listed = bool({origin, "*"} & {*self.origins}) or _host_name(site) in self._allowed
        if is_page and site != host and not is_listed:
            raise _forbidden("Origin", site)
        address = _address(request.scope["server"][0])
        if not self._keys and (is_page or (address and address.is_loopback)):
            name = _host_name(host)
            if not (name in self._names or name.endswith(".localhost") or _address(name)):
                raise _forbidden("Host", host)


def _forbidden(header: str, authority: str) -> ApiError:
    message = (
        f"the {header} header names {authority:.100}, which is not this server. If that is your "
        "proxy, start the server with --allow-host and its name."
    )
    if header == "Origin":
        message += " For a web page, give --allow-origin."
    return ApiError(403, message, code=f"{header.lower()}_not_allowed")
