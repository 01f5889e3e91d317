"""What --in-image and the flags that go with it ask for."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from aicrun.errors import UsageError
from aicrun.settings import Settings

_PATH_STARTS = ("/", "./", "../", "~/", "$")
_ARCHIVES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".sif")


class Mount(NamedTuple):
    """One --mount or --cache."""

    source: str  # of a cache, its name
    target: str  # which may begin with ~, for the home in the container
    read_only: bool = False
    is_cache: bool = False
    origin: str = ""  # where and how the user has written it

    @staticmethod
    def parse(spec: str, origin: str = "--mount") -> "Mount":
        source, *rest = spec.split(":")
        mode = rest.pop() if rest[-1:] in (["ro"], ["rw"]) else "rw"
        if not source or len(rest) > 1 or (rest and not re.match("/|~(/|$)", rest[0])):
            raise UsageError(f"{origin} {spec}: the target must begin with / or ~/, and only :ro or :rw may follow.")
        return Mount(source, rest[0] if rest else "", mode == "ro", origin=f"{origin} {spec}")

    @staticmethod
    def of_cache(spec: str, origin: str = "--cache") -> "Mount":
        name = spec.partition(":")[0]
        if not re.fullmatch(r"\w[\w.-]{0,99}", name):
            raise UsageError(
                f"{origin} {spec}: a cache has a name of letters, digits, `.`, `_` and `-`, such as pip.",
                "For a folder of your own, use --mount.",
            )
        mount = Mount.parse(spec, origin)
        return mount._replace(target=mount.target or f"~/.cache/{name}", is_cache=True)

    def here(self, home: str, env: Mapping[str, str]) -> "Mount":
        """Return the mount with this node's paths, and with `home` for a target's ~."""
        source = self.source
        if not self.is_cache:
            known = r"\$(?:(\w+)|\{(\w+)\})"
            source = re.sub(known, lambda found: env.get(found[1] or found[2]) or found[0], source)
            source = os.path.abspath(os.path.expanduser(source))
        target = home.rstrip("/") + (self.target[1:] or "/") if self.target.startswith("~") else self.target
        return self._replace(source=source, target=os.path.normpath(target or source))

    def must_exist(self) -> None:
        """Refuse a missing source, which an engine would make as root's."""
        if not os.path.exists(self.source):
            raise UsageError(f"{self.origin}: there is no {self.source} on {os.uname().nodename} to mount.")


class InImage(NamedTuple):
    """The image that a command is to run in, and how."""

    image: str  # a registry's name for it, or a path
    as_root: bool = False
    mounts: tuple[Mount, ...] = ()
    options: tuple[str, ...] = ()  # for the engine
    forwarded: tuple[str, ...] = ()  # the names of variables
    entrypoint: bool = False

    @staticmethod
    def of_flags(
        image: str | None,
        as_root: bool,
        mounts: Sequence[str],
        options: Sequence[str],
        caches: Sequence[str] = (),
        *,
        entrypoint: bool = False,
    ) -> "InImage | None":
        """Check the flags, and return what they ask for, or None without --in-image."""
        if image is None:
            if as_root or mounts or options or caches or entrypoint:
                raise UsageError("--as-root, --entrypoint, --mount, --cache and --engine-option go with --in-image.")
            return None
        if not image.strip() or image.startswith("-"):
            raise UsageError(f"--in-image takes an image's name or an archive's path, not {image!r}.")
        if any(re.fullmatch(r"-[it]*d[it]*|--detach(=.*)?", word) for word in _words(options)):
            raise UsageError("--engine-option may not detach the container: its exit code is the verdict.")
        folders = (*map(Mount.of_cache, caches), *map(Mount.parse, mounts))
        return InImage(_plain_name(image), as_root, folders, tuple(_words(options)), entrypoint=entrypoint)

    def with_defaults(self, settings: Settings) -> "InImage":
        """Return the flags with the settings' caches and mounts before their own."""
        caches = (Mount.of_cache(spec, "the setting caches has") for spec in settings.caches)
        mounts = (Mount.parse(spec, "the setting mounts has") for spec in settings.mounts)
        return self._replace(mounts=(*caches, *mounts, *self.mounts))

    @property
    def is_path(self) -> bool:
        """Whether the image is a file. That goes by its look, so that no file takes the place of a registry's image."""
        return self.image.startswith(_PATH_STARTS) or self.image.endswith(_ARCHIVES)

    def path(self, artifacts: str) -> str:
        """Return the archive's path on this node, which alone knows AICRUN_ARTIFACTS."""
        written = self.image.replace("${AICRUN_ARTIFACTS}", artifacts).replace("$AICRUN_ARTIFACTS", artifacts)
        path = os.path.abspath(os.path.expanduser(written))
        if not os.path.exists(path):
            raise UsageError(f"--in-image: there is no {path} on {os.uname().nodename}.")
        return path


def _plain_name(image: str) -> str:
    """Return Docker's name for an image that is written as for apptainer, enroot or pyxis."""
    if image.startswith(_PATH_STARTS) or (image.endswith(_ARCHIVES) and "://" not in image):
        return image
    scheme, _, name = image.rpartition("://")
    if scheme not in ("", "docker", "dockerd", "podman") or not name:
        raise UsageError(f"--in-image takes a name such as REGISTRY/app:1 or an archive's path, not {image!r}.")
    registry, is_named, repository = name.partition("#")
    if not is_named:
        return name
    registry = registry.rpartition("@")[2]  # enroot's way to choose among logins
    # Docker would take a host with no dot or port for a user of its own registry.
    return f"{registry}{'' if re.search('[.:]|^localhost$', registry) else ':443'}/{repository}"


def _words(options: Sequence[str]) -> list[str]:
    """Split options into words. `--cap-add SYS_PTRACE` may come as one value or two, but `--env=A=b c` is one word."""
    words = []
    for option in options:
        name, space, value = option.partition(" ")
        words += [name, value] if space and name.startswith("-") and "=" not in name else [option]
    return words
