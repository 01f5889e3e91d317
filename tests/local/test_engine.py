"""Asking an engine: only a status code or a listing proves that something is gone, whatever the words say."""

import json
import socketserver
import tempfile
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from aicrun.containers import daemon, neighbours
from aicrun.containers.engine import Engine
from aicrun.containers.images.store import Store
from aicrun.errors import Unreachable

NO_SOCKET = "failed to connect to the docker API at unix:///s: dial unix /s: connect: no such file or directory"
CONTAINER = {"Id": "ab12", "Name": "/web", "Config": {}, "State": {"Status": "running"}}
QUESTIONS = {
    "container": lambda engine: engine.inspect(["web"]),
    "image": lambda engine: Store(engine).inspect("web"),
    "volume": lambda engine: neighbours.find_resources(engine, "volume", ["web"]),
    "removal": lambda engine: engine.remove(["web"], 0),
}
every_question = pytest.mark.parametrize("ask", QUESTIONS.values(), ids=QUESTIONS)


@pytest.fixture
def client(tmp_path):
    """An engine that only its client reaches, which is this script."""

    def make(script):
        (tmp_path / "docker").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "docker").chmod(0o755)
        return Engine("docker", (str(tmp_path / "docker"),), {"DOCKER_HOST": f"unix://{tmp_path}/missing"})

    return make


@pytest.fixture
def served():
    """An engine at a socket. `answers` has a status and a document by path, or under "" for any path.

    A list of those is given in turn.
    """
    answers = {}

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            given = answers.get(self.path.partition("?")[0]) or answers[""]
            status, document = given.pop(0) if isinstance(given, list) else given
            if status:
                self.send_response_only(status)
                self.end_headers()
                self.wfile.write(document if isinstance(document, bytes) else json.dumps(document).encode())

        do_GET = do_DELETE = answer

    with tempfile.TemporaryDirectory() as folder, socketserver.UnixStreamServer(f"{folder}/s", Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield Engine("docker", ("/bin/false",), {"DOCKER_HOST": f"unix://{folder}/s"}), answers
        server.shutdown()


def test_a_list_of_images_is_read_again_if_one_was_removed_meanwhile(served):
    engine, answers = served
    answers["/images/json"] = [(404, {"message": "content digest sha256:ab: not found"}), (200, [{"Id": "sha256:cd"}])]
    assert engine.api.listing("/images/json") == [{"Id": "sha256:cd"}]


@every_question
def test_a_client_that_reaches_no_engine_proves_nothing_gone(client, ask):
    with pytest.raises(Unreachable, match="failed to connect"):
        ask(client(f"echo '[]'; echo '{NO_SOCKET}' >&2; exit 1"))


@every_question
def test_a_listing_that_lacks_it_proves_it_gone_in_any_words(client, ask):
    assert not ask(client('case "$*" in *inspect*|rm*) echo "nicht da" >&2; exit 1;; esac; echo "cd34 webs"'))


@every_question
def test_what_is_listed_but_cannot_be_inspected_is_unknown(client, ask):
    with pytest.raises(Unreachable):
        ask(client('case "$*" in *inspect*|rm*) echo "no such luck" >&2; exit 1;; esac; echo "ab12 web"'))


@every_question
def test_404_means_gone_in_any_words(served, ask):
    engine, answers = served
    answers[""] = 404, {"message": "nicht da"}
    assert not ask(engine)


@every_question
@pytest.mark.parametrize("status, body, code", [(403, b"", 125), (500, b"", 75), (0, b"", 75), (200, b'{"Id', 75)])
def test_a_denial_a_failure_and_half_an_answer_mean_unknown(served, ask, status, body, code):
    engine, answers = served
    answers[""] = status, body or {"message": "no such plugin"}
    with pytest.raises(Unreachable) as raised:
        ask(engine)
    assert raised.value.exit_code == code and ("no such plugin" in str(raised.value)) == (status >= 400)


def test_a_container_that_cannot_be_removed_is_returned(served):
    engine, answers = served
    answers |= {"": (409, {}), "/containers/ab12/json": (200, CONTAINER), "/containers/cd34/json": (404, {})}
    assert engine.remove(["ab12", "cd34"], 0) == ["ab12"]


def test_a_name_that_starts_several_ids_means_no_container(served):
    engine, answers = served
    answers |= {"": (500, {}), "/containers/json": (200, [{"Id": "db1"}, {"Id": "db2"}])}
    assert engine.inspect(["db"]) == []
    with pytest.raises(Unreachable):
        engine.inspect(["db1"])


def test_the_daemon_names_its_authorization_plugins(served):
    engine, answers = served
    answers["/info"] = 200, {"Plugins": {"Authorization": ["site"]}}
    assert daemon.authorization_plugins(engine) == ["site"]
