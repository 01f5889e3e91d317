"""Asking an engine's API, whose status codes mean the same in every release, unlike the words of its client."""

import contextlib
import json
import math
import os
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

from aicrun import fs, trace, waiting
from aicrun.containers.gate import address
from aicrun.errors import REFUSED, Unreachable, describe
from aicrun.waiting import Wait

_AT_ONCE = 50  # as Docker's client does


class Denied(Unreachable):
    """The site's authorization plugin forbids a request. The answer stays unknown, and asking again will not help."""

    exit_code = REFUSED


class Answer(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple[tuple[bytes, bytes], ...] = ((b"Content-Type", b"application/json"),)

    @staticmethod
    def of(status: int, value: Any) -> "Answer":
        return Answer(status, json.dumps(value).encode() + b"\n")

    @property
    def is_ok(self) -> bool:
        return self.status < 400

    @property
    def message(self) -> str:
        """Return the engine's words for a failure. They are for people, and decide nothing."""
        with trace.ignoring(Unreachable, LookupError, TypeError):  # A proxy may answer in plain text.
            return str(self.json()["message"])
        return self.body.decode(errors="replace").strip()[-2000:]

    def json(self) -> Any:
        try:
            return json.loads(self.body)
        except ValueError:
            raise Unreachable("the engine broke off its answer.") from None

    def failure(self, doing: str) -> Unreachable:
        """Return the error that this status stands for."""
        if self.status in (401, 403):
            return Denied(f"this site's engine does not allow you to {doing}.", self.message, "Ask its admin.")
        return Unreachable(f"the engine failed to {doing}, with status {self.status}.", self.message)


class Api(NamedTuple):
    endpoint: str
    party: str = ""  # the engine's name, where it should answer quickly
    timeout: float = math.inf

    def get(self, path: str, **query: str) -> Any:
        """Return the document at a path, or None if the engine says that there is none."""
        answer = self.ask("GET", path, **query)
        if answer.status == 200:
            return answer.json()
        # A name that is malformed, or is the start of several ids, means nothing either.
        if answer.status in (301, 400, 404) or (answer.status == 500 and self._is_ambiguous(path)):
            return None
        raise answer.failure(f"read {path}")

    def listing(self, path: str, **filters: Sequence[str]) -> list[Any]:
        """Return all the entries of a list that pass the filters."""
        given = json.dumps({name: values for name, values in filters.items() if values})
        answer = self.ask("GET", path, all="1", filters=given)
        if answer.status != 200:
            raise answer.failure(f"read {path}")
        return list((answer.json()["Volumes"] if path == "/volumes" else answer.json()) or ())

    def ask(self, method: str, path: str, document: Any = None, /, **query: str) -> Answer:
        """Return the engine's answer, whatever its status. Raise Unreachable if there is none."""
        return self.ask_each(method, [path], document, **query)[0]

    def ask_each(self, method: str, paths: Sequence[str], document: Any = None, /, **query: str) -> list[Answer]:
        """Make the same request for several paths, which the engine works on side by side."""
        body, answers = b"" if document is None else json.dumps(document).encode(), []
        # An answer in HTTP/1.0 ends with its connection. So reading it takes no library, which is slow to import.
        headers = f"HTTP/1.0\r\nHost: docker\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        for first in range(0, len(paths), _AT_ONCE):
            wait = Wait(self.party or "the engine", self.timeout, self.party)
            try:
                with contextlib.ExitStack() as opened:
                    links = []
                    for path in paths[first : first + _AT_ONCE]:
                        trace.event("asking", self.endpoint, method, path)
                        links.append(opened.enter_context(connect(self.endpoint)))
                        target = f"{quote(os.fsencode(path))}?{urlencode(query)}"
                        links[-1].sendall(f"{method} {target} {headers}".encode() + body)
                    answers += [_receive(link, wait) for link in links]
            except (OSError, ValueError):
                raise Unreachable(f"the engine at {self.endpoint} broke off its answer.") from None
        return answers

    def _is_ambiguous(self, path: str) -> bool:
        """Return whether several containers' ids start with the name in a path. Older engines answer that with 500."""
        kind, _, name = path.removesuffix("/json")[1:].partition("/")
        listed = self.listing("/containers/json") if kind == "containers" and name else ()
        return sum(entry["Id"].startswith(name) for entry in listed) > 1


def connect(endpoint: str) -> socket.socket:
    try:
        if path := address.path_of(endpoint):
            with contextlib.ExitStack() as on_failure:
                link = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                link.connect(path)
                on_failure.pop_all()
            return link
        return socket.create_connection((urlsplit(endpoint).hostname, urlsplit(endpoint).port or 0))
    except OSError as error:
        raise Unreachable(f"cannot connect to the engine at {endpoint}: {describe(error)}.") from None


def _receive(link: socket.socket, wait: Wait) -> Answer:
    received = bytearray()
    while len(received) <= fs.MAX_REPLY:
        if not waiting.ready(link.fileno(), waiting.SLICE):
            wait.tick()
        elif block := link.recv(1 << 16):
            received += block
        else:
            waiting.note_progress()
            head, body = bytes(received).split(b"\r\n\r\n", 1)
            return Answer(int(head[9:12]), body)
    raise Unreachable(f"an answer of the engine is larger than the limit of {fs.MAX_REPLY >> 20} MiB.")
