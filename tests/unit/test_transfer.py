"""Whose fault a failed pull or load is."""

import pytest

from aicrun.containers.engine import Engine
from aicrun.containers.images.fetching import Outcome
from aicrun.errors import Unreachable

DOCKER = Engine("docker", ("docker",), {})
LOGIN, MISSING, BUSY = (125, "docker login reg:5000"), (125, "failed: there is no such image"), (75, "the registry")


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ('Head "https://reg:5000/v2/app/manifests/1": no basic auth credentials', LOGIN),
        ("Error response from daemon: error from registry: denied", LOGIN),
        ("unexpected status from HEAD request to https://reg:5000/v2/app/manifests/1: 403 Forbidden", LOGIN),
        ("error parsing HTTP 403 response body: unexpected end of JSON input", LOGIN),
        ("pull access denied for app, repository does not exist or may require 'docker login'", LOGIN),
        ('error getting credentials - err: exec: "docker-credential-x": executable file not found in $PATH', LOGIN),
        ("unable to retrieve auth token: invalid username/password", LOGIN),
        ("reading manifest 503 in reg:5000/team/denied: manifest unknown", MISSING),
        ('failed to resolve reference "reg:5000/unauthorized:401": reg:5000/unauthorized:401: not found', MISSING),
        ("toomanyrequests: You have reached your pull rate limit", BUSY),
        ('received unexpected HTTP status: 502 Bad Gateway: "upstream not found"', BUSY),
        ('Get "https://reg:5000/v2/": dial tcp: lookup reg: no such host', BUSY),
        ('Get "https://reg:5000/v2/": dial tcp 10.0.0.1:5000: connect: permission denied', BUSY),
        ("authorization denied by plugin site: no pulls", (125, "does not allow")),
        ("write /var/lib/containerd/x: no space left on device", (75, "the disk is full")),
    ],
)
def test_a_pull(monkeypatch, said, expected):
    monkeypatch.setattr(Engine, "info", lambda _: {"ID": "1"})
    error = Outcome("pulling", said, failed=True).error(DOCKER, "reg:5000/app:1")
    assert error.exit_code == expected[0] and expected[1] in str(error)


@pytest.mark.parametrize("image", ["app", ""], ids=["pull", "load"])
def test_an_engine_that_does_not_answer_is_down_whatever_its_client_says(monkeypatch, image):
    def info(_):
        raise Unreachable("no socket")

    monkeypatch.setattr(Engine, "info", info)
    error = Outcome("doing", "failed to connect to the docker API: socket not found", failed=True).error(DOCKER, image)
    assert error.exit_code == 75 and "the engine cannot be reached" in str(error)
