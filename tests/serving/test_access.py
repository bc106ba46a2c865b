"""Keys, the scopes of the cache, and pages of other sites."""

from argparse import ArgumentParser
from unittest import mock

import pytest

from drafthead import DraftheadError
from drafthead.cli import serve as command
from drafthead.serving.access import Access

TEXT = "/v1/completions"
BODY = {"prompt": "a", "max_tokens": 1}
CHAT = {"messages": [{"role": "user", "content": "a"}]}


@pytest.mark.parametrize(
    ("path", "body"),
    [(TEXT, BODY), ("/v1/chat/completions", CHAT), ("/v1/responses", {"input": "a"})],
)
def test_requests_share_a_cache_only_with_the_same_key_and_names(served, path, body):
    def salt(key, fields):
        with mock.patch.object(served.core, "add", wraps=served.core.add) as add:
            served.http.post(path, json=body | fields, headers={"Authorization": f"Bearer {key}"})
        return add.call_args.args[0][0].cache_salt

    names = ["user", "safety_identifier", "prompt_cache_key", "cache_salt"]
    scopes = [{}, *({name: value} for name in names for value in ("", "ab"))]
    scopes += [{"user": "a", "safety_identifier": "b"}, {"user": "None"}, {"user": "null"}]
    salts = [salt(key, fields) for key in (served.key, "another key") for fields in scopes]
    assert len(set(salts)) == len(salts)
    assert [salt(served.key, fields) for fields in scopes] == salts[: len(scopes)]


def test_anthropics_key_and_user_name_a_scope_too(served):
    def salt(key, user):
        headers = {"Authorization": "", "x-api-key": key}
        with mock.patch.object(served.core, "add", wraps=served.core.add) as add:
            body = CHAT | {"metadata": {"user_id": user}}
            status = served.http.post("/v1/messages", json=body, headers=headers).status_code
        return add.call_args.args[0][0].cache_salt if status == 200 else status

    salts = [salt(key, user) for key in (served.key, "another key") for user in ("Ada", "Bob")]
    assert len(set(salts)) == 4 and salt(served.key, "Ada") == salts[0]
    assert salt("wrong", "Ada") == 401


def test_only_a_listed_origin_may_read_answers(served, serve):
    def allowed(server, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "a"}
        responses = [
            server.http.options(TEXT, headers={"Origin": origin} | asked),
            server.http.post(TEXT, json=BODY, headers={"Origin": origin}),
            server.http.post("/v1/messages", json=CHAT, headers={"Origin": origin}),
        ]
        return {
            (one.is_success, one.headers.get("access-control-allow-origin")) for one in responses
        }

    page = "http://page.example:3000"
    listing = serve(served.core.with_config(), access=Access(origins=[page + "/"]))
    assert allowed(listing, page) == {(True, page)}
    assert allowed(listing, "http://page.example") == allowed(served, page) == {(False, None)}
    assert allowed(serve(served.core.with_config(), access=Access(origins="*")), page) == {
        (True, "*")
    }


@pytest.fixture(scope="module")
def keyless(served, serve):
    return serve(served.core.with_config(), access=Access([], "127.0.0.1", ["Proxy.example"]))


@pytest.mark.parametrize(
    ("host", "origin", "without_key", "with_key"),
    [
        ("localhost:80", None, 200, 200),
        ("[::1]:80", None, 200, 200),
        ("host.docker.internal:80", None, 200, 200),
        ("localhost:80", "http://localhost:80", 200, 200),
        ("localhost:80", "app://editor", 200, 200),
        ("localhost:80", "https://page.example", 403, 403),
        ("127.0.0.1:80", "http://127.0.0.1:3000", 403, 403),
        ("localhost:80", "null", 403, 403),
        ("localhost:80", "https://proxy.example", 200, 403),
        ("proxy.example", None, 200, 200),
        ("page.example:80", None, 403, 200),
        ("localhost.page.example", None, 403, 200),
        ("page.example:80", "http://page.example:80", 403, 200),
    ],
)
def test_a_page_of_another_site_is_refused(keyless, served, host, origin, without_key, with_key):
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    for server, status in (keyless, without_key), (served, with_key):
        assert server.http.post(TEXT, json=BODY, headers=headers).status_code == status
        assert server.http.get("/metrics", headers=headers).status_code == status


def keys(*words):
    parser = ArgumentParser()
    command.add_arguments(parser)
    return command._api_keys(parser.parse_args(map(str, words)))


def test_keys_come_from_flags_the_variable_and_a_file(tmp_path, monkeypatch):
    monkeypatch.delenv("DRAFTHEAD_API_KEY", raising=False)
    assert keys() == []
    monkeypatch.setenv("DRAFTHEAD_API_KEY", "c, d\n")
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfe \r\n\r\n# Ada, Bob\r\nf")
    flags = ["--api-key", "a", "--api-key", "b", "--api-key-file", tmp_path / "keys"]
    assert keys(*flags) == [*"abcdef"]
    monkeypatch.setenv("DRAFTHEAD_API_KEY", "")
    with pytest.raises(DraftheadError, match="DRAFTHEAD_API_KEY holds no key"):
        keys()


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"# none\n", "holds no key"), (b"a # Ada", "a space"), ("a".encode("utf-16"), "as UTF-8")],
)
def test_a_key_file_that_is_unclear_is_refused(tmp_path, data, cause):
    (tmp_path / "keys").write_bytes(data)
    with pytest.raises(DraftheadError, match=cause):
        keys("--api-key-file", tmp_path / "keys")


def test_cached_tokens_tell_nothing_of_another_users_prompt(served):
    def cached(user):
        usage = served.complete("The door code is 7315. " * 3, user=user, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    assert (cached("Ada"), cached("Bob")) == (0, 0)
    assert cached("Ada") == 64  # the whole blocks of its 69 tokens
