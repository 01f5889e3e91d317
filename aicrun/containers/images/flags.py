"""What --in-image and the flags that go with it ask for."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from aicrun.errors import UsageError

_ARCHIVES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".sif")


class Mount(NamedTuple):
    """One --mount."""

    source: str
    target: str
    read_only: bool = False

    @staticmethod
    def parse(spec: str) -> "Mount":
        source, *rest = spec.split(":")
        mode = rest.pop() if rest[-1:] in (["ro"], ["rw"]) else "rw"
        if not source or len(rest) > 1 or (rest and not rest[0].startswith("/")):
            raise UsageError(f"--mount {spec}: write SOURCE, or SOURCE:/TARGET, and add :ro for read-only.")
        return Mount(source, rest[0] if rest else "", mode == "ro")

    def here(self) -> "Mount":
        """Return the mount with this node's paths. Refuse a missing source, which an engine would make as root's."""
        source = os.path.abspath(os.path.expanduser(self.source))
        if not os.path.exists(source):
            raise UsageError(f"--mount: there is no {source} on {os.uname().nodename}.")
        return Mount(source, self.target or source, self.read_only)


class InImage(NamedTuple):
    """The image that a command is to run in, and how."""

    image: str  # a registry's name for it, or a path
    as_root: bool = False
    mounts: tuple[Mount, ...] = ()
    options: tuple[str, ...] = ()  # for the engine
    forwarded: tuple[str, ...] = ()  # the names of variables

    @staticmethod
    def of_flags(image: str | None, as_root: bool, mounts: Sequence[str], options: Sequence[str]) -> "InImage | None":
        """Check the flags, and return what they ask for, or None without --in-image."""
        if image is None:
            if as_root or mounts or options:
                raise UsageError("--as-root, --mount and --engine-option go with --in-image.")
            return None
        if not image.strip() or image.startswith("-"):
            raise UsageError(f"--in-image takes an image's name or an archive's path, not {image!r}.")
        if any(re.fullmatch(r"-[it]*d[it]*|--detach(=.*)?", word) for word in _words(options)):
            raise UsageError("--engine-option may not detach the container: its exit code is the verdict.")
        return InImage(image, as_root, tuple(map(Mount.parse, mounts)), tuple(_words(options)))

    @property
    def is_path(self) -> bool:
        """Whether the image is a file. That goes by its look, so that no file takes the place of a registry's image."""
        return self.image.startswith(("/", "./", "../", "~/", "$")) or self.image.endswith(_ARCHIVES)

    def path(self, artifacts: str) -> str:
        """Return the archive's path on this node, which alone knows AICRUN_ARTIFACTS."""
        written = self.image.replace("${AICRUN_ARTIFACTS}", artifacts).replace("$AICRUN_ARTIFACTS", artifacts)
        path = os.path.abspath(os.path.expanduser(written))
        if not os.path.exists(path):
            raise UsageError(f"--in-image: there is no {path} on {os.uname().nodename}.")
        return path


def _words(options: Sequence[str]) -> list[str]:
    """Split options into words. `--cap-add SYS_PTRACE` may come as one value or two, but `--env=A=b c` is one word."""
    words = []
    for option in options:
        name, space, value = option.partition(" ")
        words += [name, value] if space and name.startswith("-") and "=" not in name else [option]
    return words
