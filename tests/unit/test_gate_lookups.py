"""A name can pass to another job between the gate's look and the engine's. So no name is sent on after a look."""

import contextlib
import json
import socket
from types import SimpleNamespace

import pytest

from aicrun.containers.engine import Answer, Api
from aicrun.containers.gate import containers, server
from aicrun.containers.gate.view import JobView
from aicrun.containers.gate.wire import Call
from tests.unit.machines import Host, owner

ID = "1" * 64
OURS = {"aicrun.scope": "job812"}
CONTAINER = {"Id": ID, "Name": "/db", "Config": {"Labels": OURS}, "State": {"Status": "running"}}
NETWORK = {"Id": ID, "Name": "net", "Labels": OURS}


@pytest.fixture
def ask(tmp_path):
    """Return the gate's answer to a request, and the paths that it has sent on. Its own look finds `existing`."""

    def ask(line, existing=None, **document):
        view = JobView(SimpleNamespace(upstream="", engine=None), owner(Host(tmp_path), [], state_dir=str(tmp_path)))
        view.get, sent, answers = (existing or {}).get, [], []
        client, ours = socket.socketpair()
        with client, ours:
            body = json.dumps({"Container": "db", **document})
            client.sendall(f"{line} HTTP/1.1\r\nHost: d\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            call = Call(ours, "")
            call.send = call.pass_on = lambda document=None: sent.append(call.path) or Answer.of(200, {})
            if document:
                call.send = lambda document: sent.append(document["Container"]) or Answer.of(200, {})
            call.answer = answers.append
            server.serve_call(call, view, SimpleNamespace())
        return (answers or [None])[0], sent

    return ask


@pytest.fixture(autouse=True)
def ambiguous(monkeypatch):
    """The engine's answer to the gate's second look at a word that could begin an id."""
    monkeypatch.setattr(Api, "ask", lambda _, method, path: Answer.of(400 if "/a1" in path else 404, {"message": path}))


@pytest.mark.parametrize(
    ("line", "path"), [("DELETE /containers/a1", "/containers/a1/json"), ("DELETE /networks/a1", "/networks/a1")]
)
def test_the_start_of_several_ids_gets_the_engines_answer(ask, line, path):
    answer, sent = ask(line)
    assert (sent, answer.status, answer.message) == ([], 400, path)


@pytest.mark.parametrize(
    ("endpoints", "name"),
    [([], "db-aicrun-job812"), (["db"], "db"), (["db", "db-aicrun-job812"], "db-aicrun-job812")],
)
def test_a_forced_disconnect_of_a_container_that_is_gone_is_for_the_engine(ask, endpoints, name):
    network = NETWORK | {"Containers": {f"ep-{one}": {"Name": one} for one in endpoints}}
    assert ask("POST /networks/net/disconnect", {"/networks/net": network}, Force=True)[1] == [name]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("DELETE /containers/db?force=1", "No such container: db"),
        ("POST /containers/db/stop", "No such container: db"),
        ("POST /containers/db/exec", "No such container: db"),
        ("POST /containers/db/attach", "No such container: db"),
        ("GET /containers/db/json", "No such container: db"),
        ("GET /containers/db/logs", "No such container: db"),
        ("POST /commit?container=db", "No such container: db"),
        ("DELETE /v4.3.0/libpod/containers/db", 'no container with name or ID "db" found: no such container'),
        ("GET /networks/app_default", "network app_default not found"),
        ("DELETE /networks/app_default", "network app_default not found"),
        ("POST /networks/net/connect", "network net not found"),
        ("DELETE /v4.3.0/libpod/networks/net", "unable to find network with name or ID net: network not found"),
        ("DELETE /volumes/data", "get data: no such volume"),
        ("DELETE /v4.3.0/libpod/volumes/data?force=true", 'no volume with name "data" found: no such volume'),
    ],
)
def test_what_the_gate_has_not_found_is_not_asked_for_again(ask, line, message):
    answer, sent = ask(line)
    assert (sent, answer.status, answer.message) == ([], 404, message)


@pytest.mark.parametrize("verb", ["connect", "disconnect"])
def test_nor_is_a_container_for_a_network(ask, verb):
    answer, sent = ask(f"POST /networks/net/{verb}", {"/networks/net": NETWORK})
    assert (sent, answer.status, answer.message) == ([], 404, "No such container: db")


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("DELETE /volumes/data?force=1", 204),
        ("DELETE /v4.3.0/libpod/containers/db?ignore=true", 200),
        ("POST /v4.3.0/libpod/containers/db/stop?ignore=true", 204),
    ],
)
def test_a_request_that_tolerates_a_missing_name_passes(ask, line, status):
    answer, sent = ask(line)
    assert (sent, answer.status) == ([], status)


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("GET /containers/db/json", f"/containers/{ID}/json"),
        ("POST /containers/db/attach", f"/containers/{ID}/attach"),
        ("POST /containers/db/stop", f"/containers/{ID}/stop"),
        ("GET /networks/net", f"/networks/{ID}"),
        ("POST /networks/net/disconnect", f"/networks/{ID}/disconnect"),
    ],
)
def test_what_it_has_found_is_asked_for_by_its_id(ask, line, path):
    assert ask(line, {"/containers/db/json": CONTAINER, "/networks/net": NETWORK})[1] == [path]


@pytest.mark.parametrize(
    ("leaves", "done"), [("before", []), ("meanwhile", ["created", "removed"]), ("half", ["created"])]
)
def test_no_container_is_left_for_a_client_that_has_gone(tmp_path, leaves, done):
    view, log = JobView(SimpleNamespace(upstream="", engine=None), owner(Host(tmp_path), [])), []
    view.remove = lambda container: log.append("removed")
    client, ours = socket.socketpair()

    def send(document):
        client.close() if leaves == "meanwhile" else client.shutdown(socket.SHUT_WR)
        log.append("created")
        return Answer.of(201, {"Id": ID})

    with client, ours:
        client.sendall(b"POST /containers/create HTTP/1.1\r\nHost: d\r\n\r\n")
        call = Call(ours, "")
        call.send = send
        if leaves == "before":
            client.close()
        with contextlib.nullcontext() if leaves == "half" else pytest.raises(ConnectionError):
            containers._send_unless_left(call, {}, view)
    assert log == done
