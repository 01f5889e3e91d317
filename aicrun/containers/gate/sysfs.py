"""A writable /sys and cgroup for a confined container, as --privileged gives them and no other option does.

A bind of the host's /sys would show the host's network devices, and let a Docker in the container move its own
containers out of the cgroup that keeps them from foreign GPUs. So /sys is bound in parts, and the cgroup by itself.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from aicrun.containers import errands, labels
from aicrun.containers.engine import Container
from aicrun.containers.gate.docker_spec import DockerSpec
from aicrun.containers.gate.libpod_spec import LibpodSpec
from aicrun.containers.gate.view import JobView
from aicrun.probe import Probe
from aicrun.records import files

_CGROUPS = "/sys/fs/cgroup"
_NETWORK = "/sys/devices/virtual/net"
_OF_LINKS = ("/sys/block", "/sys/class", "/sys/dev")
_LINK_PREFIX, _EMPTY = "cgroup-", "empty"


def make_writable(spec: DockerSpec | LibpodSpec, folder: Path) -> None:
    """A cgroup is named after the container, which has no id yet. So the source is a link, aimed at each start."""
    taken = [Path(target) for target in spec.binds()]
    spared = [_CGROUPS, *_OF_LINKS, *([] if spec.has_host_network else [_NETWORK])]
    for part in _parts("/sys", spared):
        if not any(Path(part).is_relative_to(target) for target in taken):
            spec.bind(part, part, recursive=False)
    if not any(Path(_CGROUPS).is_relative_to(target) for target in taken):
        link = folder / f"{_LINK_PREFIX}{files.new_token()}"
        _rest(link)
        spec.bind(str(link), _CGROUPS)


@contextlib.contextmanager
def starting(container: Container, view: JobView) -> Iterator[None]:
    """The cgroup exists only while the container runs, and `docker cp` needs the source at other times too."""
    mounts = container.host_config.get("Mounts") or () if labels.CONFINED in container.labels else ()
    link = next((Path(mount["Source"]) for mount in mounts if mount["Target"] == _CGROUPS), None)
    if link is None or not link.name.startswith(_LINK_PREFIX):
        yield
        return
    is_systemds = view.get("/info")["CgroupDriver"] == "systemd"
    own = f"system.slice/docker-{container.id}.scope" if is_systemds else f"docker/{container.id}"
    # The engine wants to see the source before it makes the cgroup, and then takes over the one that it finds.
    _as_root(view, "mkdir", "-p", f"{errands.TREE}/{own}")
    _aim(link, f"{_CGROUPS}/{own}")
    try:
        yield
    finally:
        _rest(link)
        if "populated 0" in Probe().read_or(f"{_CGROUPS}/{own}/cgroup.events"):  # the start has failed before that
            _as_root(view, "rmdir", f"{errands.TREE}/{own}")


def _as_root(view: JobView, *command: str) -> None:
    errands.run(view.gate.engine, _CGROUPS, command, *labels.as_options(view.owner.context.labels))


def _parts(folder: str, spared: list[str]) -> Iterator[str]:
    """Other file systems that are mounted in /sys are not in a privileged container's."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.path in spared or not entry.is_dir(follow_symlinks=False):
            continue
        if any(path.startswith(f"{entry.path}/") for path in spared):
            yield from _parts(entry.path, spared)
        elif entry.stat().st_dev == os.stat("/sys").st_dev:
            yield entry.path


def _rest(link: Path) -> None:
    (link.parent / _EMPTY).mkdir(parents=True, exist_ok=True)
    _aim(link, _EMPTY)


def _aim(link: Path, target: str) -> None:
    draft = link.with_name(f".{files.new_token()}")
    draft.parent.mkdir(mode=0o700, exist_ok=True)
    draft.symlink_to(target)
    draft.replace(link)
