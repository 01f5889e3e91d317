"""The runner's end of the connection: a single call, or an attachment to a run that reconnects."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from aicrun import installation, messages, packing, text, trace
from aicrun.errors import AicrunError, Unreachable, UsageError
from aicrun.head.frames import STREAMS, Frame, Subscription
from aicrun.records.verdict import Verdict
from aicrun.remote import connecting, protocol, ssh
from aicrun.remote.protocol import Lost
from aicrun.settings import Settings

_CLIENT_SETTINGS = ("host", "transport", "ssh_config", "remote_python", "remote_command", "lease")
_FIRST_TRIES = 3
_CANCEL_TIMEOUT = 30
_SILENCE_AFTER_CANCEL = 3  # the agent sends something every second


class _Connection:
    """One connection to an agent, which it ships and starts if need be."""

    def __init__(self, chosen: dict[str, Any], is_cancelled: Callable[[], bool] = lambda: False) -> None:
        self.settings, self.chosen, self.is_cancelled = Settings(**chosen), chosen, is_cancelled
        self._lock = threading.Lock()
        self._ready = self._closed = self.is_torn = False
        self._exit: tuple[int | None, str] = None, ""
        self._channel = connecting.connect(self.settings)
        self.frames = self._frames()

    def open(self) -> None:
        """Wait until the agent is ready, and send it aicrun's sources if it asks for them."""
        if not self.settings.remote_command:
            self._write(_bootstrap(self.chosen.get("state_dir", "")))
        for kind, data in self.frames:
            if kind == "ship":
                sources = packing.for_sending()
                self._write(b"%d\n%s" % (len(sources), sources))
            elif kind == "ready":
                if json.loads(data) != protocol.VERSION:
                    raise AicrunError(
                        f"the aicrun on {self.settings.host} speaks another protocol. Install this release there."
                    )
                self._ready = True
                return

    def ask(self, kind: str, **parts: Any) -> None:
        """Send the one request, with the settings that apply on the head node."""
        theirs = {name: value for name, value in self.chosen.items() if name not in _CLIENT_SETTINGS}
        self.send(kind, {"settings": theirs, "debug": trace.enabled, **parts})

    def send(self, kind: str, value: Any = None) -> None:
        self.feed(kind, protocol.pack(value))

    def feed(self, kind: str, data: bytes) -> bool:
        """Send a frame of raw bytes, and return whether it was taken."""
        return self._write(protocol.frame(kind, data))

    def close(self) -> None:
        if not self._closed:
            self._closed, self._exit = True, self._channel.close()

    def _write(self, data: bytes) -> bool:
        """Send the data, and return whether that worked.

        After a failure nothing more is sent: it would be taken for the rest of a half-written frame.
        """
        with self._lock:
            try:
                if not self.is_torn:
                    self._channel.send(data)
            except (OSError, ValueError):
                self.is_torn = True
        return not self.is_torn

    def _frames(self) -> Iterator[Frame]:
        """Yield the agent's frames, and raise once the connection is silent or over.

        Messages and errors are handled here.
        """
        decoder, silent = protocol.Decoder(after_noise=True), 0.0
        while (data := self._channel.receive(0.25)) != b"":
            # Counted and not clocked, so that a suspended client does not blame the network.
            silent = 0 if data else silent + 0.25
            limit = _SILENCE_AFTER_CANCEL if self.is_cancelled() and self._ready else self.settings.ssh_timeout
            if limit and silent >= limit and (self._ready or not ssh.may_prompt()):
                raise Lost(f"{self.settings.host} has been silent for {text.duration(silent)}.")
            for kind, payload in decoder.feed(data or b""):
                if kind == "message":
                    messages.say(*json.loads(payload))
                elif kind == "error":
                    raise _error(json.loads(payload))
                else:
                    yield kind, payload
        self.close()
        if self._ready:
            raise Lost(f"the connection to {self.settings.host} was lost.", self._exit[1])
        raise ssh.failure(self.settings, *self._exit)


def _bootstrap(state_dir: str) -> bytes:
    """Return what the remote Python reads first: its program, then what to look for."""
    program = packing.sources()["aicrun/remote/bootstrap.py"].content.decode()
    wanted = {"state": state_dir, "name": installation.PREFIX + packing.digest(), "marker": protocol.MARKER.decode()}
    return f"{program!a}\n{json.dumps(wanted)}\n".encode()


def _error(told: dict[str, Any]) -> AicrunError:
    error = (UsageError if told["usage"] else AicrunError)(told["text"])
    error.exit_code = told["code"]
    return error


def call(name: str, chosen: dict[str, Any], arguments: dict[str, Any]) -> Any:
    """Perform one of `operations` on the head node, and return its result."""
    with contextlib.closing(_Connection(chosen)) as connection:
        connection.open()
        connection.ask("call", name=name, arguments=arguments)
        return next(json.loads(data) for kind, data in connection.frames if kind == "result")


class RemoteAttachment:
    """An attachment over SSH. It counts the bytes that it has handed on, and asks for the rest after a reconnect."""

    def __init__(self, request: Subscription, chosen: dict[str, Any]) -> None:
        self.request, self.chosen, self.settings = request, chosen, Settings(**chosen)
        self._key = request.key  # the head node adds a number to one that is taken
        self._connection: _Connection | None = None
        self._asked = False  # the head node may have heard of the run
        self._cancel: Verdict | None = None
        self._cancelled_at = 0.0

    def cancel(self, verdict: Verdict) -> None:
        self._cancel, self._cancelled_at = verdict, time.monotonic()
        self.renew()

    def renew(self) -> None:
        """Renew the lease, or repeat the cancel. Any thread may call this."""
        if connection := self._connection:
            connection.send("cancel" if self._cancel else "renew", self._cancel)

    def feed(self, kind: str, data: bytes) -> bool:
        """Send a frame, and return whether it was taken. None is without a connection, nor a part after a cancel."""
        connection = None if self._cancel and kind == "part" else self._connection
        return connection is not None and connection.feed(kind, data)

    def frames(self) -> Iterator[Frame]:
        offsets = dict.fromkeys(STREAMS, 0)
        failures, since = 0, 0.0
        while True:
            try:
                for kind, data in self._attach(offsets):
                    if kind == "run":
                        self._key = json.loads(data)["key"]
                        if failures:
                            messages.note(f"connected to {self.settings.host} again")
                        failures = 0
                    if kind in offsets:
                        offsets[kind] += len(data)
                    yield kind, data
                return
            except AicrunError as error:
                if not isinstance(error, Lost) and not (self._asked and failures):
                    raise
                failures, since = failures + 1, since if failures else time.monotonic()
                self._give_up_if_due(error, failures, since)
                if failures == 1:
                    messages.note(str(error), "Trying again.")
                time.sleep(min(0.1 * 2 ** min(failures, 10), 1 if self._cancel else 5))

    def _attach(self, offsets: dict[str, int]) -> Iterator[Frame]:
        """Connect once, and yield the frames from these offsets on."""
        with contextlib.closing(_Connection(self.chosen, lambda: self._cancel is not None)) as connection:
            connection.open()
            if self._cancel and not self._asked:
                yield "end", protocol.pack({"verdict": self._cancel})
                return
            self._asked = True
            connection.ask("attach", request=self.request._replace(offsets=offsets, cancel=self._cancel))
            self._connection = connection
            try:
                for frame in connection.frames:
                    yield frame
                    if frame[0] == "end":
                        return
                    if connection.is_torn and frame[0] == "idle":  # it could no longer be cancelled, or renewed
                        raise Lost(f"{self.settings.host} has stopped listening.")
            finally:
                self._connection = None

    def _give_up_if_due(self, error: AicrunError, failures: int, since: float) -> None:
        """Raise once it is no use to try again. After a cancel, or before the run was asked for, that is soon."""
        now = time.monotonic()
        if not self._asked and (failures >= _FIRST_TRIES or self._cancel):
            raise error
        if now - since > self.settings.reconnect_timeout or (
            self._cancel and now - self._cancelled_at > _CANCEL_TIMEOUT
        ):
            asked = self.request.step or self.request.plan
            lease, what = asked.lease if asked else 0, "The step" if self.request.step else "It"
            fate = f"{what} is cancelled when its lease of {text.duration(lease)} runs out." if lease else "It goes on."
            back = f"aicrun logs -f --host {self.settings.host} {self._key}"
            raise Unreachable(f"lost touch with run {self._key}.", str(error), f"{fate} To get back in: {back}")
