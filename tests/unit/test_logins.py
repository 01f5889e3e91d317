"""Which logins travel with a run, and which failures of a pull are worth another try."""

import base64
import contextlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from aicrun.client import runner_logins
from aicrun.containers import logins, registries
from aicrun.containers.context import Context
from aicrun.containers.engine import Answer
from aicrun.containers.gate import pulls
from aicrun.containers.images.retrying import Retries
from aicrun.containers.registries import Login
from aicrun.errors import UsageError
from aicrun.records.record import Closing, Record
from aicrun.settings import Settings


@pytest.fixture(autouse=True)
def config(clean_environment, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.delenv("REGISTRY_AUTH_FILE", raising=False)
    keys = ("https://index.docker.io/v1/", "https://a.test", "a.test:5000", "b.test")
    auths = {key: {"auth": base64.b64encode(f"me:{key}".encode()).decode()} for key in keys}
    Path("config.json").write_text(json.dumps({"auths": auths}))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("make test", ""),
        ("docker pull a.test/app", "a.test"),
        ("docker run -v /data:/data a.test:5000/app", "a.test:5000"),
        ("docker pull mirror.a.test/app", ""),
        ("docker run team/app", "docker.io"),
        ("docker ps", ""),
        ("docker pull $IMAGE", "b.test"),
        ("./script.sh", "a.test"),
        ("docker build .", "b.test"),
        ("apptainer exec docker://a.test/app true", "a.test"),
    ],
)
def test_only_the_registries_that_a_command_names_count(command, expected):
    Path("script.sh").write_text("docker run \\\n  a.test/app")
    Path("Dockerfile").write_text("FROM b.test/base")
    found = runner_logins.needed((), command.split(), {"IMAGE": "b.test/app", "UNUSED": "a.test:5000/app"})
    assert list(found) == expected.split()


def test_the_variable_beats_the_files_and_always_travels(monkeypatch):
    monkeypatch.setenv("AICRUN_REGISTRY_LOGIN", "robot$ci:p@ss: word@https://A.test/\r\n\nme@x.test:token@c.test\n")
    monkeypatch.setenv("DOCKER_AUTH_CONFIG", json.dumps({"auths": {"b.test": {"username": "u", "password": "p"}}}))
    assert runner_logins.needed(["a.test", "b.test", "docker.io", "none.test"], (), {}) == {
        "a.test": Login("robot$ci", "p@ss: word"),
        "b.test": Login("u", "p"),
        "c.test": Login("me@x.test", "token"),
        "docker.io": Login("me", "https://index.docker.io/v1/"),
    }


@pytest.mark.parametrize("value", ["hush", "me:hush", "hush@a.test", "me:hush@"])
def test_a_malformed_variable_is_refused_and_not_shown(monkeypatch, value):
    monkeypatch.setenv("AICRUN_REGISTRY_LOGIN", value)
    with pytest.raises(UsageError, match=r"^line 1 of AICRUN_REGISTRY_LOGIN is not USER:PASSWORD@REGISTRY\.$"):
        registries.of_variable()


@pytest.mark.parametrize(
    ("helper", "login", "warning"),
    [
        ("""echo '{"Username": "<token>", "Secret": "t"}'""", Login(identitytoken="t"), ""),
        ("echo credentials not found in native keychain; exit 1", None, ""),
        ("echo the keyring is locked; exit 1", None, "the keyring is locked"),
        ("echo hush", None, "not in Docker's form"),
    ],
)
def test_what_a_credential_helper_may_answer(tmp_path, monkeypatch, capsys, helper, login, warning):
    Path("config.json").write_text('{"credHelpers": {"a.test": "mine"}}')
    Path("docker-credential-mine").write_text(f"#!/bin/sh\n{helper}")
    Path("docker-credential-mine").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert runner_logins.needed(["a.test"], (), {}).get("a.test") == login
    assert warning in (said := capsys.readouterr().err) and bool(said) == bool(warning) and "hush" not in said


@pytest.mark.parametrize(
    ("complaint", "is_retried"),
    [
        ("received unexpected HTTP status: 503 Service Unavailable", True),
        ("toomanyrequests: slow down", True),
        ("failed to copy: read tcp 10.0.0.1:4->10.0.0.2:443: read: connection reset by peer", True),
        ("short read: expected 9 bytes but got 3: unexpected EOF", True),
        ("net/http: TLS handshake timeout", True),
        ("dial tcp 127.0.0.1:5001: connect: connection refused", True),
        ("dial tcp: lookup a.test: no such host", False),
        ("manifest for a.test/timeout:503 not found: manifest unknown", False),
        ("x509: certificate signed by unknown authority", False),
        ("unauthorized: authentication required", False),
    ],
)
def test_which_failures_are_tried_again(complaint, is_retried):
    pauses = []
    retries = Retries("a.test/timeout:503", 3, pauses.append)
    assert [retries.wait_if_due(complaint) for _ in range(4)] == [is_retried] * 3 + [False]
    assert pauses == [1, 3, 9] * is_retried


def test_the_gate_hides_the_error_of_a_download_that_is_tried_again(monkeypatch):
    monkeypatch.setattr(pulls.time, "sleep", lambda seconds: None)
    answers = iter(
        [
            (200, [b'{"status": "one"}\n{"errorDetail": {"mess', b'age": "unexpected EOF"}}\n']),
            (500, [b'{"message": "i/o timeout"}']),
            (200, [b'{"status": "two"}\n']),
        ]
    )
    call = SimpleNamespace(streamed=lambda: contextlib.nullcontext((Answer((one := next(answers))[0]), iter(one[1]))))
    owner = SimpleNamespace(context=Context(None, Settings(), {}, None), record=None)
    with pulls.streamed(call, owner, "app") as (head, blocks):
        assert (head.status, b"".join(blocks)) == (200, b'{"status": "one"}\n{"status": "two"}\n')


@pytest.mark.parametrize(
    ("words", "user"),
    [
        ("exec docker://a.test/app true", "a"),
        ("pull docker://localhost/app", "local"),
        ("pull docker://b.test/app", None),
        ("build app.sif app.def", None),
        ("pull oras://b.test/app", None),
    ],
)
def test_apptainer_gets_only_the_login_for_the_image_that_it_is_given(words, user):
    held = {"a.test": Login("a", "p"), "localhost": Login("local", "p")}
    lent = logins.lend(held, "apptainer", words.split(), {}, None)
    assert lent.variables.get("APPTAINER_DOCKER_USERNAME") == user


def test_apptainer_keeps_a_login_that_the_script_has_given_it():
    env = {"SINGULARITY_DOCKER_PASSWORD": "mine"}
    assert logins.lend({"a.test": Login("a", "p")}, "apptainer", ["docker://a.test/app"], env, None).variables == {}


def test_a_job_that_outlives_its_run_puts_no_login_on_file(tmp_path):
    root = Record(tmp_path / "runs/key")
    root.path.mkdir(parents=True)
    root.write("closed", Closing())
    logins.put_on_file(root, {"a.test": Login("a", "p")})
    assert [path.name for path in root.path.iterdir()] == ["closed.json"]
