"""Uses the server's chat page in a real browser, with SmolLM2-135M-Instruct.

Usage: page_check.py CHROMIUM [PICTURE], in a Python that has browser.txt installed too.
"""

import sys
import tempfile
from contextlib import ExitStack

from playwright.sync_api import Browser, Page, expect, sync_playwright

from drafthead.benchmarks.serving.http_server import DRAFTHEAD, HttpServer

KEY = "sésame"
MARKUP = '<img src="x" onerror="document.title=1"><script>document.title=2</script>&amp;'
QUESTION = "Write a Python function that checks whether a number is prime."
# The browser resolves no name, so neither it nor the page can leave this machine.
LOCAL = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
expect.set_options(timeout=60_000)


def visit(browser: Browser, server: HttpServer, problems: list[str]) -> Page:
    def heard(text: str) -> None:
        if "status of 40" not in text:  # refusals are part of the check
            problems.append(text)

    page = browser.new_page(viewport={"width": 860, "height": 720})
    page.on("console", lambda message: heard(message.text))
    page.on("pageerror", lambda error: heard(str(error)))
    page.on("request", lambda one: one.url.startswith(server.url) or heard(one.url))
    page.goto(server.url)
    return page


def send(page: Page, text: str) -> None:
    page.fill("#message", text)
    page.press("#message", "Enter")


def ask(page: Page, text: str) -> str:
    send(page, text)
    expect(page.locator("#send")).to_have_text("Send")
    expect(page.locator("#error")).to_be_hidden()
    return page.locator(".content").last.text_content() or ""


def check_chat(page: Page, server: HttpServer, picture: str | None) -> None:
    expect(page.locator("#gain")).to_have_text("off")
    expect(page.locator("#login")).to_be_hidden()
    answer = ask(page, QUESTION)
    tau = float(page.inner_text("#tau"))
    assert abs(tau - server.metrics()["acceptance_length"]) < 0.006
    assert page.locator("#chat mark").count() > 20 and float(page.inner_text("#speed")) > 0
    if picture:
        page.locator(".user").scroll_into_view_if_needed()
        page.screenshot(path=picture)
    messages = [{"role": "user", "content": QUESTION}]
    assert answer == server.stream("/v1/chat/completions", messages=messages).text

    page.click("#clear")
    assert ask(page, QUESTION) == answer and float(page.inner_text("#tau")) > 2 * tau
    with page.expect_request("**/chat/completions") as sent:
        send(page, "Now write a long story about it.")
    assert [one["content"] for one in sent.value.post_data_json["messages"][:2]] == [
        QUESTION,
        answer,
    ]
    expect(page.locator(".content").nth(1)).not_to_be_empty()
    page.click("#send")
    expect(page.locator("#send")).to_have_text("Send")
    expect(page.locator("#error")).to_be_hidden()

    page.click("#clear")
    answer = ask(page, f"Write an HTML page with a heading, a script and this line: {MARKUP}")
    assert "<script" in answer or "<img" in answer, answer
    assert MARKUP in page.locator(".user").text_content() and page.title() == "drafthead"
    assert page.locator("#chat :not(p, span, mark, small)").count() == 0

    send(page, "word " * 9000)
    expect(page.locator("#error")).to_contain_text("too long")
    assert page.input_value("#message").startswith("word word")


def check_key_and_learning(page: Page) -> None:
    for key, said in ("wrong", "missing or wrong"), (KEY, ""):
        page.fill("#key", key)
        page.press("#key", "Enter")
        expect(page.locator("#error")).to_contain_text(said)
    expect(page.locator("#login")).to_be_hidden()
    expect(page.locator("#gain")).to_have_text("+0.0%")
    assert "Paris" in ask(page, "What is the capital of France?")
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie") == "0"


def main() -> None:
    chromium, *picture = sys.argv[1:]
    problems: list[str] = []
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = playwright.chromium.launch(executable_path=chromium, args=LOCAL)
        with ExitStack() as stack:
            server = HttpServer(stack, *DRAFTHEAD, "--max-new-tokens", 256)
            check_chat(visit(browser, server, problems), server, next(iter(picture), None))
        with ExitStack() as stack:
            server = HttpServer(stack, *DRAFTHEAD, "--api-key", KEY, "--learn", folder)
            page = visit(browser, server, problems)
            check_key_and_learning(page)
            page.close()
    assert not problems, problems
    print("the page works")


if __name__ == "__main__":
    main()
