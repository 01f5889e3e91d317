"""The private names by which a job holds its images in the engine.

A pin is a second tag, `localhost/aicrun-pins/SCOPE/KIND/NAME:TAG`. The engine keeps it, so every exec of the job sees
it, and no prune of dangling images takes the image away.
"""

import re
from typing import Literal, NamedTuple, get_args

PREFIX = "localhost/aicrun-pins/"
LABEL = "aicrun.pins"  # the scope, on the empty image that says whose its pins are

# tag: what the tag means to the job. On the empty image, the job has removed it.
# found: the tag named that image before the job made it, so the job may not remove it.
# new: the job has brought this image to the engine. The pin's tag is the image's id.
# owner: the empty image.
Kind = Literal["tag", "found", "new", "owner"]

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_TAGGED = re.compile(rf"((?:[\w.:\[\]-]+/)?{_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?", re.ASCII)
_PIN = re.compile(rf"{PREFIX}([\w-]+)/({'|'.join(get_args(Kind))})/([\w./-]+:\w[\w.-]*)", re.ASCII)
_HEX = "hex--"


class Pin(NamedTuple):
    """One pin: whose it is, what it says, and about which tag."""

    scope: str
    kind: Kind
    tag: str

    @staticmethod
    def parse(name: str) -> "Pin | None":
        """Return the pin that has this name in the engine, or None for any other name."""
        if not (match := _PIN.fullmatch(name)):
            return None
        tag = re.sub(rf"^{_HEX}((?:[0-9a-f]{{2}})+)/", lambda host: f"{bytes.fromhex(host[1]).decode()}/", match[3])
        return Pin(match[1], match[2], tag)  # type: ignore[arg-type]

    @property
    def name(self) -> str:
        """The name in the engine. A registry's port or capitals are not allowed there, so they are written in hex."""
        host, slash, rest = self.tag.partition("/")
        tag = f"{_HEX}{host.encode().hex()}/{rest}" if slash and not re.fullmatch(_PART, host) else self.tag
        return f"{PREFIX}{self.scope}/{self.kind}/{tag}"


def owner_of(scope: str) -> Pin:
    """Return the pin of a job's empty image."""
    return Pin(scope, "owner", "empty:latest")


def by_id(scope: str, kind: Kind, image_id: str) -> Pin:
    """Return the pin that holds an image by its id, whatever tags it has."""
    return Pin(scope, kind, f"image:{image_id.removeprefix('sha256:')}")


def tag_of(word: str, *, podman: bool = False) -> str | None:
    """Return the one spelling of a tag, such as `app:latest`. An id, a digest or a pin has none."""
    if word.startswith(PREFIX) or re.fullmatch("sha256:[0-9a-f]+|[0-9a-f]{64}", word):
        return None
    word = re.sub(r"^(index\.)?docker\.io/", "", word.removeprefix("localhost/") if podman else word)
    match = _TAGGED.fullmatch(re.sub("^library/(?=[^/]+$)", "", word))
    return f"{match[1]}:{match[2] or 'latest'}" if match else None


def repository_of(name: str) -> str:
    """Return an image's name without its tag and digest."""
    return re.sub(r"(:[\w.-]+)?(@.*)?$", "", name, count=1)


def unpinned(reply: bytes) -> bytes:
    """Return an engine's reply with the plain tag in the place of each pin."""

    def plain(match: re.Match[bytes]) -> bytes:
        pin = Pin.parse(match[0].decode())
        return pin.tag.removesuffix(":latest").encode() if pin else match[0]

    return re.sub(_PIN.pattern.encode(), plain, reply)
