"""Pass a pull on to the engine with the run's login, and again if that is refused or the network fails."""

import base64
import contextlib
import json
import os
import time
from collections.abc import Iterator

from aicrun import messages, trace
from aicrun.containers import logins, registries
from aicrun.containers.engine import Answer
from aicrun.containers.gate.wire import Call
from aicrun.containers.images import fetching
from aicrun.containers.images.retrying import Retries
from aicrun.containers.owner import Owner

_ONE, _ALL = "x-registry-auth", "x-registry-config"


def add_login(call: Call, owner: Owner, image: str) -> None:
    """Add the run's login for the image's registry to a request that has none, as from an SDK or under sudo."""
    registry = registries.registry_of(image)
    login = logins.of(owner.context, owner.record).get(registry)
    if login and not any(map(_header(call, _ONE).get, ("password", "auth", "identitytoken", "registrytoken"))):
        _set_header(call, _ONE, _for_api(registry, login))


def add_logins(call: Call, owner: Owner) -> None:
    """Add the run's logins to a build, for the images that it begins from."""
    if found := logins.of(owner.context, owner.record):
        ours = {registries.key_of(registry): _for_api(registry, login) for registry, login in found.items()}
        _set_header(call, _ALL, ours | _header(call, _ALL))


def _fall_back(call: Call, owner: Owner, image: str, complaint: str) -> bool:
    """If the registry has refused the run's login, put the node's own or none in its place. Return whether it has.

    A token may have expired while the job was queued.
    """
    registry, sent = registries.registry_of(image), _header(call, _ONE)
    ours = logins.of(owner.context, owner.record).get(registry)
    is_ours = ours == tuple(sent.get(field, "") for field in registries.Login._fields)
    if not is_ours or fetching.Outcome("", f"error: {complaint}", failed=True).cause != "login":
        return False
    theirs = registries.look_up(registries.read_config(registries.config_files(os.environ)[0]), registry)
    if theirs == ours:
        return False
    messages.note(f"{registry} has refused this run's login, so it is tried without")
    _set_header(call, _ONE, _for_api(registry, theirs) if theirs else {})
    return True


def _for_api(registry: str, login: registries.Login) -> dict[str, object]:
    return login._asdict() | {"serveraddress": registries.key_of(registry)}


def _header(call: Call, name: str) -> dict[str, object]:
    with trace.ignoring(ValueError, TypeError):  # The engine, too, takes that for no login.
        return dict(json.loads(base64.urlsafe_b64decode(call.header(name) + "==")))
    return {}


def _set_header(call: Call, name: str, document: dict[str, object]) -> None:
    call.set_header(name, base64.urlsafe_b64encode(json.dumps(document).encode()))


@contextlib.contextmanager
def streamed(call: Call, owner: Owner, image: str) -> Iterator[tuple[Answer, Iterator[bytes]]]:
    """Do what `call.streamed` does. The client sees the progress of every try, and only the last one's error."""
    add_login(call, owner, image)
    retries = Retries(image, owner.context.settings.pull_retries, time.sleep)
    with contextlib.ExitStack() as connection:

        def ask() -> tuple[Answer, Iterator[bytes]]:
            while True:
                connection.close()
                head, blocks = connection.enter_context(call.streamed())
                if head.is_ok:
                    return head, blocks
                head = head._replace(body=b"".join(blocks))
                if not (retries.wait_if_due(head.message) or _fall_back(call, owner, image, head.message)):
                    return head, iter([head.body])

        def progress(blocks: Iterator[bytes]) -> Iterator[bytes]:
            for line in _lines(blocks):
                if not retries.wait_if_due(_error_in(line)):
                    yield line
                    continue
                head, blocks = ask()
                failure = {"errorDetail": {"message": head.message}, "error": head.message}
                yield from progress(blocks) if head.is_ok else [json.dumps(failure).encode() + b"\r\n"]
                return

        head, blocks = ask()
        yield head, progress(blocks) if head.is_ok else blocks


def _lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for block in blocks:
        *lines, rest = (rest + block).split(b"\n")
        yield from (line + b"\n" for line in lines)
    yield rest


def _error_in(line: bytes) -> str:
    with trace.ignoring(ValueError, LookupError, TypeError):  # It is progress.
        return str(json.loads(line)["errorDetail"]["message"]) if b'"errorDetail"' in line else ""
    return ""
