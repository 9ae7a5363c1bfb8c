"""Tokens, logins, proxies and certificates: who gets them, and that no message shows them."""

import base64
import shutil
import ssl
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pytest
from mock_hub import DATA, REPO, SECRET, WANTED, WEIGHTS, contents


@pytest.mark.parametrize("saved", [False, True])
def test_the_token_goes_to_the_endpoint_alone(locate, hub, tmp_path, saved):
    hub.token = "made-up"
    locate(REPO, expect="input", saying=f"is gated: accept its terms at {hub.endpoint}/{REPO}, and set HF_TOKEN")
    (tmp_path / "token").write_text("made-up\n" if saved else "outdated\n")
    locate(REPO, HF_HOME=str(tmp_path), HF_TOKEN="" if saved else "made-up")
    assert [request.headers["Authorization"] for request in hub.weight_requests()] == [None]


def test_the_token_does_not_follow_an_address_that_resembles_the_endpoint(locate, hub, folder):
    hub.token = "made-up"
    under_another_name = hub.endpoint.replace("127.0.0.1", "localhost")
    with_the_endpoint_as_user = f"{hub.endpoint}@{hub.storage.removeprefix('http://')}"
    for address in under_another_name, with_the_endpoint_as_user:
        hub.storage = address
        hub.requests.clear()
        locate(REPO, HF_TOKEN=hub.token)
        (request,) = hub.weight_requests()
        assert hub.token not in str(request.headers)
        shutil.rmtree(folder)


def test_the_token_does_not_follow_a_redirected_listing(locate, hub):
    hub.listing_refusals = [(307, {"Location": f"{hub.storage}/api/models/{REPO}/revision/main"})]
    locate(REPO, HF_TOKEN="made-up")
    assert [request.headers["Authorization"] for request in hub.requests[:2]] == ["Bearer made-up", None]


def test_a_redirect_cannot_lead_to_a_local_file(locate, hub, tmp_path):
    (tmp_path / "storage").mkdir()
    (tmp_path / "storage" / WEIGHTS).write_bytes(DATA)
    hub.storage = tmp_path.as_uri()
    locate(REPO, expect="io", saying="redirected to an unsafe address")


def test_a_token_without_access_is_explained(locate, hub):
    hub.listing_refusals = [(403, {"X-Error-Code": "GatedRepo"}), (404, {"X-Error-Code": "RepoNotFound"})]
    for cause in "is gated: accept its terms", "if the model is private":
        text = locate(REPO, HF_TOKEN="made-up", expect="input", saying=cause).text
        assert "check that your token" in text and "made-up" not in text
    assert len(hub.requests) == 2  # a refusal is not retried


SETTINGS = [
    {"TRANSFORMERS_OFFLINE": "1"},
    {"HF_HUB_OFFLINE": "0", "TRANSFORMERS_OFFLINE": "1"},
    {"HF_HUB_OFFLINE": "", "TRANSFORMERS_OFFLINE": "yes"},
    {"HUGGING_FACE_HUB_TOKEN": "older"},
    {"HUGGING_FACE_HUB_TOKEN": "older", "HF_TOKEN": " newer\n"},
    {"HF_TOKEN": " ", "HF_TOKEN_PATH": "$HOME/saved"},
    {"HF_TOKEN": "given", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "True"},
    {"HF_TOKEN_PATH": "~/saved", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"},
    {"HF_TOKEN_PATH": "~/saved", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "0"},
    {"HF_HOME": "${HOME}/$PLACE/$UNSET", "PLACE": "here"},
    {"XDG_CACHE_HOME": "~"},
    {"HF_HUB_CACHE": "~/newer", "HUGGINGFACE_HUB_CACHE": "~/older", "HF_HOME": "~/home"},
]


def test_variables_mean_what_they_do_to_huggingface_hub(locate, run_client, hub, tmp_path):
    (tmp_path / "saved").write_text("saved\n")
    code = f"""
import importlib, os
from huggingface_hub import constants, utils
before = dict(os.environ)
for settings in {SETTINGS}:
    os.environ.clear()
    os.environ.update(before | settings)
    importlib.reload(constants)
    print(constants.HF_HUB_OFFLINE, utils.get_token_to_send(None), constants.HF_HUB_CACHE)"""
    words = run_client(code)
    for settings, offline, token, cache in zip(SETTINGS, words[::3], words[1::3], words[2::3], strict=True):
        hub.requests.clear()
        if offline == "True":
            locate("acme/other", **settings, expect="input", saying="unset TRANSFORMERS_OFFLINE")
            assert not hub.requests
        else:
            assert Path(locate(REPO, **settings).text).parents[2] == Path(cache)
            assert hub.requests[0].headers["Authorization"] == (None if token == "None" else f"Bearer {token}")


def test_a_token_that_is_held_back_is_named_as_the_cause(locate, hub):
    hub.token = SECRET
    locate(REPO, HF_TOKEN=SECRET, HF_HUB_DISABLE_IMPLICIT_TOKEN="1", expect="input", saying="unset HF_HUB_DISABLE_IMP")


def with_login(address, login):
    return address.replace("://", f"://{login}@")


@pytest.mark.parametrize("password", [f"{SECRET}%2F%40:", f"{SECRET}@#?"])
def test_a_login_goes_to_the_endpoint_alone_in_place_of_the_token(locate, hub, password):
    locate(REPO, HF_ENDPOINT=with_login(hub.endpoint, f"me:{password}"), HF_TOKEN="made-up")
    basic = "Basic " + base64.b64encode(f"me:{unquote(password)}".encode()).decode()
    for request in hub.requests:
        assert request.headers["Authorization"] == (None if request.path.startswith("/storage/") else basic)


def test_no_message_holds_a_password(locate, hub):
    """The locate fixture looks for it in all that is printed, and so for the storage's signature."""
    mirror = {"HF_ENDPOINT": with_login(hub.endpoint, f"me:{SECRET}")}
    locate("acme/other", **mirror, expect="input", saying=f"that {hub.endpoint} will serve")
    locate(REPO, "--revision", "v9", **mirror, expect="input", saying="has no revision v9")
    hub.listing_refusals = [(403, {"X-Error-Code": "GatedRepo"}), (200, {}, b"<html>")]
    locate(REPO, **mirror, expect="input", saying="the password in HF_ENDPOINT")
    locate(REPO, **mirror, expect="io", saying="not a list of files")
    hub.tags = {"config.json": "../outside"}
    locate(REPO, **mirror, expect="io", saying="no usable ETag")
    hub.tags, hub.faults = {}, ["denied"]
    locate(REPO, **mirror, expect="input", saying="HTTP status 403")
    locate(REPO, **mirror)
    hub.stop()
    assert "using the cached copy" in locate(REPO, **mirror).notes[0]
    locate("acme/other", **mirror, expect="input", saying="cannot be reached")
    locate("acme/other", HF_ENDPOINT=f"{hub.endpoint}/{SECRET}/hub", expect="input", saying="cannot be reached")
    bare = mirror["HF_ENDPOINT"].removeprefix("http://")
    for address in bare, with_login(hub.endpoint, f"127.0.0.1:1/{SECRET}"), f"{hub.endpoint}?key={SECRET}":
        locate(REPO, HF_ENDPOINT=address, expect="input", saying="HF_ENDPOINT must")


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
def test_a_proxy_is_used_and_its_password_is_not_shown(locate, hub, variable):
    proxy = {variable: with_login(hub.serve(), f"me:{SECRET}")}
    locate(REPO, "--revision", "v9", **proxy, NO_PROXY="127.0.0.1", expect="input")
    assert hub.requests.pop().path.startswith("/")
    hub.listing_refusals = [(407,)]
    locate(REPO, **proxy, expect="io", saying="the proxy wants another user or password")
    assert contents(locate(REPO, **proxy).text) == WANTED
    assert all(request.headers["Proxy-Authorization"] for request in hub.requests)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program to make a certificate")
def test_certificates_are_checked(locate, hub, tmp_path):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=hub"
    subprocess.run([*request.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    endpoint = hub.serve(tls)
    locate(REPO, HF_ENDPOINT=endpoint, expect="input", saying="CURL_CA_BUNDLE")
    locate(REPO, HF_ENDPOINT=endpoint, SSL_CERT_FILE="cert", expect="io", saying="redirected to an unsafe address")
    hub.storage = hub.serve(tls)
    assert contents(locate(REPO, HF_ENDPOINT=endpoint, CURL_CA_BUNDLE="cert").text) == WANTED
