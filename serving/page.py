"""Serves the chat page. Its policy lets it run its own script alone, and reach this server alone."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

from fastapi.responses import HTMLResponse


def _allowed(html: str, tag: str) -> str:
    (content,) = re.findall(f"<{tag}>(.*?)</{tag}>", html, re.S)
    digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
    return f"{tag}-src 'sha256-{digest}'"


@cache
def _page() -> tuple[str, dict[str, str]]:
    html = files("drafthead.serving").joinpath("page.html").read_text("utf-8")
    policy = [
        "default-src 'none'",
        _allowed(html, "script"),
        _allowed(html, "style"),
        "connect-src 'self'",
        "img-src data:",  # the icon
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # no string ever becomes markup
    ]
    return html, {"Content-Security-Policy": "; ".join(policy), "X-Content-Type-Options": "nosniff"}


async def chat_page() -> HTMLResponse:
    """Needs no key, since it holds nothing of this server's. The page asks for one."""
    html, headers = _page()
    return HTMLResponse(html, headers=headers)
