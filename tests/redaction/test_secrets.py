"""A token is passed in every possible way, and must not show in anything that a job leaves."""

import html
import json
import logging
import os
import pickle
import shlex
import uuid
import warnings
from pathlib import Path
from urllib.parse import quote, quote_plus

import generate
import pytest
import requests
from generate import load, store
from leaks import Token, quote_credentials, shown, written
from marks import slow
from ports import CLOSED, with_closed_port
from processes import python
from reference import assert_same_bits
from web_server import serving

import pipeline as pl
from pipeline import errors, redaction
from pipeline.storage import faults

IMAGE = generate.image((32, 32), "uint16")


@pytest.fixture
def token():
    return Token.random()


@pytest.fixture
def server(tmp_path_factory, monkeypatch, in_an_empty_folder):
    """A server that quotes credentials. Its `url` is that of an image."""
    monkeypatch.setattr(faults, "PAUSES", (0.01,))
    store((root := tmp_path_factory.mktemp("served")) / "in.zarr", IMAGE, chunks=(8, 8))
    with serving(root) as server:
        server.has_ranges, server.refuses, server.objection = False, None, quote_credentials
        server.url += "/in.zarr"
        yield server


# Each way to pass a token returns the input's URL and its headers.
WAYS = {
    "signed URL": lambda url, token: (f"{url}?expires=1&sig={quote(token, safe='')}", {}),
    "plain query": lambda url, token: (f"{url}?t={token}", {}),
    "login": lambda url, token: (url.replace("//", f"//me:{quote(token, safe='')}@"), {}),
    "bearer": lambda url, token: (url, {"Authorization": f"Bearer {token}"}),
    "other header": lambda url, token: (url, {"X-Lab": str(token)}),
}


@pytest.mark.parametrize(
    ("command", "way"),
    [
        *(("run", way) for way in WAYS),
        *(("batch", way) if way == "bearer" else slow("batch", way) for way in WAYS),
    ],
)
def test_a_command_that_fails_and_then_succeeds(cli, server, token, way, command, caplog):
    caplog.set_level(logging.DEBUG)
    url, headers = WAYS[way](server.url, token)
    words = ["run", url, "out.zarr", "--input-option", f"headers={json.dumps(headers)}"]
    if command == "batch":
        job = {"version": 1, "input": url, "output": "out.zarr", "steps": ["linear"]}
        Path("job.yaml").write_text(json.dumps(job | {"input_options": {"headers": headers}}))
        words = ["batch", "job.yaml"]
    words += ["--cluster=none", "--tile=8", "--debug", "--report=report.json", "--resume"]

    server.refuses = "/c/3/1"
    failed = cli(*words)
    assert failed[0] == 1 and "no good" in failed[2] and "To go on" in failed[2]
    assert token.is_in(server.got) and b"no good" in b"".join(written().values())
    assert not token.is_in(failed, written(), caplog.text)

    server.refuses = None
    results = [cli(*words), cli("info", "out.zarr"), cli("info", "out.zarr", "--json")]
    assert [status for status, *_ in results] == [0, 0, 0]
    assert_same_bits(load("out.zarr"), IMAGE)
    assert not token.is_in(results, written(), caplog.text)


@pytest.mark.parametrize("way", WAYS)
def test_python_errors_and_reprs(server, token, way):
    url, headers = WAYS[way](server.url, token)
    image = pl.open(url, storage_options={"headers": headers})
    views = image, image.plan(), image.save("out.zarr")
    assert not token.is_in(*views, repr(views), *(view._repr_html_() for view in views))
    server.refuses = "/c/3/1"
    with pytest.raises(OSError, match="no good") as refused:
        image.compute()
    server.shutdown()
    server.server_close()
    with pytest.raises(OSError, match="Cannot read") as down:
        pl.open(url, storage_options={"headers": headers})
    assert not token.is_in(shown(refused.value), shown(down.value))
    assert isinstance(down.value.__cause__, requests.ConnectionError)


@pytest.mark.parametrize("way", ["option", "nested option", "environment"])
def test_an_object_store_that_refuses(cli, server, token, way, monkeypatch, caplog):
    pytest.importorskip("s3fs")
    caplog.set_level(logging.DEBUG)
    options = [f"endpoint_url={server.url.removesuffix('/in.zarr')}"]
    if way == "option":
        options += ["key=me", "secret=dummy", f"token={token}"]
    elif way == "nested option":
        login = "aws_access_key_id: me, aws_secret_access_key: dummy"
        options += [f"client_kwargs={{{login}, aws_session_token: {token}}}"]
    else:
        monkeypatch.setenv("AWS_SESSION_TOKEN", token)
    server.refuses = "/"
    words = ["run", store("in.zarr", IMAGE), "s3://bucket/out.zarr", "--cluster=none", "--debug"]
    result = cli(*words, *(f"--output-option={option}" for option in options))
    assert result[0] and token.is_in(server.got) and "no good" in caplog.text
    assert not token.is_in(result, caplog.text, written())


@pytest.mark.slow
def test_the_logs_of_a_commands_workers(server, token):
    pytest.importorskip("bokeh")
    server.refuses = "/c/3/1"
    words = ["run", f"{server.url}?t={token}", "out.zarr", "--tile=8", "--workers=1", "--debug"]
    failed = python("-m", "pipeline", *words, "--device=cpu", "--performance-report=p.html")
    assert failed.returncode == 1 and "Compute Failed" in failed.stderr
    assert "p.html" in written() and not token.is_in(failed.stdout, failed.stderr, written())
    assert "PRIVATE KEY" not in f"{failed} {written()}"


@pytest.mark.slow
def test_a_clusters_logs_and_dashboard(server, monkeypatch):
    import dask.array as da

    def careless(block):
        raise ValueError(f"denied: {os.environ['LAB_API_TOKEN']}")

    monkeypatch.setenv("LAB_API_TOKEN", other := Token(uuid.uuid4().hex))
    tokens = [Token.random() for _ in WAYS]
    given = [way(server.url, token) for way, token in zip(WAYS.values(), tokens, strict=True)]
    images = [pl.open(url, storage_options={"headers": headers}) for url, headers in given]
    images.append(pl.open(da.ones(4).map_blocks(careless, dtype="f4")))
    server.refuses, seen = "/c/3/1", []
    with pl.cluster(device="cpu", workers=1) as client:
        for image in images:
            with pytest.raises(pl.PipelineError) as raised:
                image.save("out.zarr", overwrite=True)
            seen.append(shown(raised.value))
        (worker,) = client.nthreads()
        site = client.dashboard_link.removesuffix("status")
        pages = ["pipeline/figures.json", "info/main/logs.html", "info/main/exceptions.html"]
        pages.append(f"info/logs/{quote_plus(worker)}.html")
        *others, exceptions, logs = (requests.get(site + page, timeout=30).text for page in pages)
    assert all("no good" in page and "denied" in page for page in (exceptions, logs))
    for secret in (*tokens, other):
        assert not secret.is_in(seen, others, exceptions, logs, written())


@pytest.mark.parametrize(
    "option",
    [
        "secret=TOKEN",
        "client_kwargs={aws_secret_access_key: TOKEN}",
        "config_kwargs={proxies: {ftp: 'http://me:TOKEN@CLOSED'}}",
        "s3_additional_kwargs={SSECustomerKey: TOKEN}",
        "connection_string=AccountName=me;AccountKey=TOKEN",
        "secert=TOKEN",
        "password=pw1",
    ],
)
@pytest.mark.parametrize("joined", [False, True])
def test_the_command_to_go_on_with(cli, token, option, joined, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("pipeline.execution.runner.Runner.run_pass", interrupt)
    store("in.zarr", IMAGE)
    words = ["run", "in.zarr", "out.zarr", "--cluster=none", "--input-option", "anon=true"]
    given = ["--output-option", with_closed_port(option).replace("TOKEN", token)]
    masked = ["--output-option", option.partition("=")[0] + "=***"]
    if joined:
        given, masked = ["=".join(given)], ["=".join(masked)]
    lead, _, line = cli(*words, *given)[2].splitlines()[-1].partition(": ")
    assert lead == "To go on, fill in each ***"
    assert shlex.split(line) == ["pipeline", *words, *masked, "--resume"]


def test_the_command_to_go_on_with_shows_where_a_query_was(cli, server, token):
    server.refuses = "/c/3/1"
    error = cli("run", f"{server.url}?id=1", "out.zarr", "--cluster=none", "--tile=8")[2]
    assert f"'{server.url}?***'" in error.splitlines()[-1]


@pytest.mark.parametrize(
    "words",
    [
        "run in.zarr out.zarr --input-options key=TOKEN",
        "--input-option key=TOKEN run in.zarr out.zarr",
        "run in.zarr out.zarr --input-option key TOKEN",
        "run in.zarr out.zarr --input-option headers={Authorization: Bearer TOKEN}",
        "run in.zarr out.zarr --input-option 'client_kwargs={secret: !TOKEN x}'",
        "run ftp://me:TOKEN@CLOSED/in.zarr out.zarr",
        "run http://me:TOKEN@CLOSED/in.zarr out.zarr",
        "run in.zarr out.zarr --dtype http://CLOSED/in.zarr?sig=TOKEN",
        "run in.zarr out.zarr --workers http://CLOSED/in.zarr?sig=TOKEN",
        "batch job.yaml",
    ],
)
def test_a_slip_is_refused_without_the_secret(cli, token, words):
    Path("job.yaml").write_text(f"version: 1\noutput_options:\n  secret: !{token}\n")
    result = cli(*shlex.split(with_closed_port(words).replace("TOKEN", token)), "--debug")
    assert result[0] == 2 and not token.is_in(result)


@pytest.mark.parametrize(
    ("header", "says"),
    [
        (("Authorization", "Bearer TOKEN\n"), "header Authorization holds a line break"),
        (("X-Lab", "TOKEN\r\nX-Other: 1"), "header X-Lab holds a line break"),
        (("X-Lab", " TOKEN"), "starts with a space"),
        (("X-Lab", "TOKEN\N{HORIZONTAL ELLIPSIS}"), "HTTP cannot send"),
        (("Authorization: Bearer TOKEN", ""), "must be one word"),
    ],
)
def test_a_header_that_cannot_be_sent(server, token, header, says):
    name, value = (part.replace("TOKEN", token) for part in header)
    with pytest.raises(ValueError, match=says) as raised:
        pl.open(server.url, storage_options={"headers": {name: value}})
    assert not token.is_in(shown(raised.value))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_SECRET_ACCESS_KEY", "TOKEN"),
        ("AWS_SESSION_TOKEN", "TOKEN"),
        ("AZURE_STORAGE_CONNECTION_STRING", "AccountName=me;AccountKey=TOKEN"),
        ("FSSPEC_GCS", '{"token": {"refresh_token": "TOKEN"}}'),
        ("FTP_PROXY", "http://me:TOKEN@CLOSED"),
    ],
)
def test_a_credential_in_the_environment(token, name, value, monkeypatch):
    def careless(*_):
        raise KeyError(token)

    monkeypatch.setenv(name, with_closed_port(value).replace("TOKEN", token))
    with pytest.raises(pl.PipelineError) as wrapped:
        pl.open(IMAGE).map(careless).compute()
    assert not token.is_in(shown(wrapped.value))


def test_a_variable_that_is_set_or_changed_later_is_noticed(monkeypatch):
    for value in (uuid.uuid4().hex, uuid.uuid4().hex):
        assert redaction.redacted(value) == value
        monkeypatch.setenv("LAB_API_TOKEN", value)
        assert redaction.redacted(value) == "***"


def test_the_end_of_a_password_that_was_taken_for_a_path():
    redaction.register_url(f"http://me:12/{(end := uuid.uuid4().hex)}@{CLOSED}/a.tif")
    assert end not in redaction.redacted(f"with url: /{end}%40{CLOSED}/a.tif")


@pytest.mark.parametrize(
    "spelt",
    [
        str,
        repr,
        ascii,
        json.dumps,
        html.escape,
        shlex.quote,
        quote,
        quote_plus,
        lambda text: quote(quote(text, safe="").lower()),
        lambda text: repr(repr(text.encode())),
        lambda text: json.dumps(text).replace("/", "\\/"),
    ],
)
def test_a_secret_is_found_however_it_is_escaped(spelt):
    secret = "ab/+ 'é\"\n&\\<cd"
    redaction.register_options({"client_kwargs": [{"any_name": secret}]})
    assert redaction.redacted(f"got {spelt(secret)}!").strip("got b'\"\\!") == "***"


@pytest.mark.parametrize(
    "text",
    [
        "Max retries exceeded with url: /a.tif?s=TOKEN (Caused by",
        "<FsspecStore(HTTPFileSystem, https://host/a.zarr?s=TOKEN)>",
        "headers={'X-Amz-Security-Token': b'TOKEN'}",
        "Authorization: Basic TOKEN",
        "S3FileSystem(secret='TOKEN')",
        "refused Bearer TOKEN",
    ],
)
def test_a_secret_that_was_never_given_to_us_is_known_by_its_shape(token, text):
    assert not token.is_in(redaction.redacted(text.replace("TOKEN", token)))


def test_ordinary_text_is_left_alone():
    redaction.register_url("https://host/get?file=experiment-12.tif&format=zarr&id=1")
    redaction.register_options({"key": "k", "anon": True, "region_name": "eu-west-1"})
    text = "Cannot read /data/token=1/secret: experiment-12.tif, key 1, zarr in eu-west-1. Is it?"
    assert redaction.redacted(text) == text


def test_a_record_keeps_a_path_that_is_spelt_like_a_password(cli, token, monkeypatch):
    monkeypatch.setenv("LAB_PASSWORD", token[:10])
    store(f"{token[:10]}.zarr", IMAGE)
    assert cli("run", f"{token[:10]}.zarr", "out.zarr", "linear", "--cluster=none")[0] == 0
    status, out, _ = cli("verify", "out.zarr")
    assert status == 0 and "recomputed 0" not in out


def test_every_error_and_warning_of_ours_and_those_of_others(token):
    class Stubborn(Exception):
        def __str__(self):
            return f"with {token}"

    redaction.register_options({"secret": token})
    redaction.protect_logs()
    kinds = [k for k in vars(errors).values() if isinstance(k, type) and issubclass(k, Exception)]
    for kind in kinds:
        assert str(pickle.loads(pickle.dumps(kind(f"bad {token}")))) == "bad ***"
    for cause in (Stubborn(), OSError(2, token, token), ExceptionGroup("", [KeyError(token)])):
        with (
            pytest.raises(errors.ReadError) as raised,
            faults.wrap_errors(errors.ReadError, "read", ""),
        ):
            raise cause
        assert raised.value.__cause__ is cause and not token.is_in(shown(raised.value))
    assert "bad ***" in warnings.formatwarning(f"bad {token}", UserWarning, "library.py", 1)


@pytest.mark.parametrize(
    "given",
    [
        {"input": f"http://{CLOSED}/in.zarr?id=1"},
        {"output_options": ["secret=TOKEN"]},
        {"output_options": {"endpoint_url": f"http://me:TOKEN@{CLOSED}"}},
    ],
)
def test_write_job_refuses_credentials(in_an_empty_folder, given):
    with pytest.raises(ValueError, match="credentials"):
        pl.open(store("in.zarr", IMAGE)).write_job("job.yaml", output="out.zarr", **given)
    assert not Path("job.yaml").exists()


@pytest.mark.parametrize(
    "url", ["s3://a:b@host/p", "s3://a:b/c@host/p", "s3://token@host/p", "s3://host/p?sig=a&b=c"]
)
def test_every_form_of_credentials_is_left_out(url):
    assert redaction.redacted(f"at {url} it failed") == "at s3://host/p it failed"


def test_so_are_those_of_a_url_that_was_taken_for_a_path(cli):
    url = "s3://key:hunter2@host/file"
    store("in.zarr", IMAGE)
    run = ["run", "in.zarr", "out.zarr"]
    for words in (["batch", url], [*run, f"convolve:weights={url}.csv"], [*run, "--report", url]):
        status, _, error = cli(*words)
        assert status == 2 and "host/file" in error and "hunter" not in error
    with pytest.raises(FileNotFoundError, match=r"file s3:/host/file\.csv does not exist"):
        pl.open(IMAGE).convolve(f"{url}.csv")
