"""Following a connection to the engine's BuildKit, which buildx and compose use in place of `POST /build`.

It is gRPC over HTTP/2. Headers are compressed, so a call is known by the fields of its message. Messages pass
unchanged: the gate only holds a build back until its tags are in place, and its result until that is pinned.
"""

import contextlib
import re
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from aicrun import messages, trace
from aicrun.containers.gate.wire import Call, Reader
from aicrun.containers.images import freeing
from aicrun.containers.images.job_images import JobImages, Turn
from aicrun.errors import describe

_DATA, _HEADERS, _RESET, _END_STREAM = 0, 1, 3, 1
_PREFACE = b"SM\r\n\r\n"  # the end of what a client sends first
_FRONTENDS = ([b"dockerfile.v0"], [b"gateway.v0"])
_PRUNE = bytes.fromhex("6293c7e978ed3512753257ee15ef1ea4d87a18d765b517")  # /moby.buildkit.v1.Control/Prune, compressed
_PRUNE_NOTHING = b"\0\0\0\0\x0a" + b"\x0a\x08id==none"  # a request whose one field is a filter that nothing matches
_MOST_BUILDS = 256
Fields = dict[int, list[bytes]]


class Frame(NamedTuple):
    kind: int
    flags: int
    stream: int
    payload: bytes

    @property
    def ends_stream(self) -> bool:
        return self.kind == _RESET or (self.kind == _HEADERS and bool(self.flags & _END_STREAM))

    def __bytes__(self) -> bytes:
        head = len(self.payload).to_bytes(3, "big") + bytes([self.kind, self.flags]) + self.stream.to_bytes(4, "big")
        return head + self.payload


def follow(call: Call, job: JobImages) -> None:
    with call.connected() as (engine, from_client), ThreadPoolExecutor(_MOST_BUILDS) as threads:
        connection = _Connection(call.client, engine, job, threads)
        threads.submit(connection.send_requests, from_client)
        connection.send_replies(is_upgrade=call.method == "POST")


def fields_of(message: bytes) -> Fields:
    """Return the strings and inner messages of a protobuf message, by their field's number."""
    found: Fields = {}
    at = 0
    with trace.ignoring(IndexError):
        while at < len(message):
            key, at = _varint(message, at)
            size, at = _varint(message, at) if key & 7 in (0, 2) else ({1: 8, 5: 4}.get(key & 7, len(message)), at)
            if key & 7 == 2:
                found.setdefault(key >> 3, []).append(message[at : at + size])
            at += size if key & 7 else 0
    return found


def tags_to_export(request: Fields) -> list[str] | None:
    """Return the tags that a Solve request asks for, or None if its result is no image of this engine."""
    exporters = [(request.get(3), request.get(4))]  # before BuildKit 0.13 there was only one
    exporters += [(inner.get(1), inner.get(2)) for inner in map(fields_of, request.get(13, ()))]
    images = [_as_map(attributes) for kind, attributes in exporters if kind in ([b"moby"], [b"image"])]
    stored = [image for image in images if image.get("store") != "false"]
    return [name for image in stored for name in image.get("name", "").split(",") if name] if stored else None


def _is_solve(request: Fields) -> bool:
    """Return whether this is Control.Solve, the one request with the ids of both a build and a session."""
    return all(re.fullmatch(rb"[\w-]{16,64}", request.get(number, [b""])[0]) for number in (1, 5))


def _as_map(entries: list[bytes] | None) -> dict[str, str]:
    pairs = map(fields_of, entries or ())
    return {pair.get(1, [b""])[0].decode(): pair.get(2, [b""])[0].decode(errors="replace") for pair in pairs}


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while message[at] & 0x80:
        value, shift, at = value | (message[at] & 0x7F) << shift, shift + 7, at + 1
    return value | message[at] << shift, at + 1


def _frames(reader: Reader) -> Iterator[Frame]:
    while len(head := reader.read(9)) == 9:
        yield Frame(head[3], head[4], int.from_bytes(head[5:], "big"), reader.read(int.from_bytes(head[:3], "big")))


class _FirstMessages:
    """Puts the first message of each stream together."""

    def __init__(self) -> None:
        self._parts: dict[int, bytearray | None] = {}

    def completed_by(self, frame: Frame) -> Fields | None:
        parts = self._parts.setdefault(frame.stream, bytearray()) if frame.kind == _DATA else None
        if parts is None:
            return None
        parts += frame.payload
        if len(parts) < 5 or len(parts) < (end := 5 + int.from_bytes(parts[1:5], "big")):
            return None
        self._parts[frame.stream] = None
        return fields_of(bytes(parts[5:end]))


class _Build(NamedTuple):
    tags: list[str] | None
    turn: Future[Turn]
    held: contextlib.ExitStack


class _Connection:
    def __init__(self, client: socket.socket, engine: socket.socket, job: JobImages, threads: ThreadPoolExecutor):
        self.client, self.engine, self.job, self.threads = client, engine, job, threads
        self._builds: dict[int, _Build] = {}  # by their streams
        self._held_back: dict[int, list[Frame]] = {}
        self._sending = threading.Lock()

    def send_requests(self, reader: Reader) -> None:
        firsts, prunes = _FirstMessages(), set()
        with self._ending_on_trouble():
            self.engine.sendall(reader.read_through(_PREFACE))
            for frame in _frames(reader):
                if frame.kind == _HEADERS and _PRUNE in frame.payload and freeing.spares_build_cache(self.job):
                    prunes.add(frame.stream)
                if frame.kind == _DATA and frame.payload and frame.stream in prunes:
                    frame = frame._replace(payload=_PRUNE_NOTHING)
                self._send(frame, firsts.completed_by(frame) or {})
        with trace.ignoring(OSError):
            self.engine.shutdown(socket.SHUT_RDWR)

    def send_replies(self, *, is_upgrade: bool) -> None:
        reader, firsts = Reader(self.engine), _FirstMessages()
        with self._ending_on_trouble():
            if is_upgrade:
                self.client.sendall(head := reader.read_through(b"\r\n\r\n"))
                while b" 101 " not in head[:16] and (block := reader.read(1)):
                    self.client.sendall(block)
            for frame in _frames(reader):
                if frame.stream in self._builds:
                    result = firsts.completed_by(frame)
                    if result is not None or frame.ends_stream:
                        self._finish(frame.stream, result or {})
                self.client.sendall(bytes(frame))
        self._hang_up()
        for stream in list(self._builds):
            with trace.ignoring(Exception):
                self._finish(stream, {})

    def _send(self, frame: Frame, request: Fields) -> None:
        """Send a frame on. Only the request that reads a Dockerfile can wait: BuildKit gives the others 3 s."""
        if _is_solve(request):
            tags, held = tags_to_export(request), contextlib.ExitStack()
            self._builds[frame.stream] = _Build(tags, self.threads.submit(self._take_turn, tags, held), held)
        with self._sending:
            if request.get(2) in _FRONTENDS or request.get(6) in _FRONTENDS:
                self._held_back[frame.stream] = []
                self.threads.submit(self._release, frame.stream, list(self._builds.values()))
            if frame.kind == _DATA and frame.stream in self._held_back:
                self._held_back[frame.stream].append(frame)
            else:
                self.engine.sendall(bytes(frame))

    def _take_turn(self, tags: list[str] | None, held: contextlib.ExitStack) -> Turn:
        if tags is not None:
            self.job.prepare_to_pin()
        return held.enter_context(self.job.turn(writes=tags or (), reads=lambda tag: True))

    def _release(self, stream: int, builds: list[_Build]) -> None:
        with self._ending_on_trouble():
            for build in builds:
                build.turn.result()
            with self._sending:
                self.engine.sendall(b"".join(map(bytes, self._held_back.pop(stream))))

    def _finish(self, stream: int, result: Fields) -> None:
        build, said = self._builds.pop(stream), _as_map(result.get(1))
        with build.held:
            turn = build.turn.result()
            # The first is the id in containerd's image store, and the second in the others.
            ids = [said[key] for key in ("containerimage.digest", "containerimage.config.digest") if key in said]
            if build.tags is not None and ids:
                turn.built(next(filter(self.job.store.inspect, ids), ids[0]), build.tags)

    @contextlib.contextmanager
    def _ending_on_trouble(self) -> Iterator[None]:
        """Fail the build by hanging up, since the gate cannot speak within the client's call."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, OSError):
                trace.failure(error)
                messages.error(describe(error))
            self._hang_up()

    def _hang_up(self) -> None:
        for link in (self.client, self.engine):
            with trace.ignoring(OSError):
                link.shutdown(socket.SHUT_RDWR)
