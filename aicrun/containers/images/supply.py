"""Having an image ready on this node. One that is there is used as it is, as `docker run` would."""

import os
import re
from pathlib import Path

from aicrun import programs, text, trace
from aicrun.containers.engine import Engine
from aicrun.containers.images import ledger, transfer
from aicrun.containers.images.ledger import Image, Ledger
from aicrun.errors import Unreachable, UsageError
from aicrun.records import files, fresh
from aicrun.schedulers.base import Pause

# Few engines unpack zstd, and some need a program on the daemon's PATH for xz.
_UNPACKERS = {b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zX": "xz"}
_THROUGH = 'set -o pipefail; "$0" -dc | "$@"'


def for_engine(engine: Engine, name: str, archive: str, state: Path, pause: Pause) -> str:
    """Returns the image's id, so that nobody's retagging changes what runs. `archive` is a path, or empty."""
    notes, source = Ledger(state), _identity(archive) if archive else ""

    def present() -> Image | None:
        known = notes.from_archive(source) if archive else [name]
        return next(filter(None, (ledger.look_up(engine, one) for one in known)), None)

    if not (image := present()):
        with transfer.turn(f"{engine.kind} {source or name}", name, pause):
            image = present() or _bring(engine, name, archive, notes, pause)
    notes.use(image)
    return image.id


def for_apptainer(program: str, name: str, archive: str, state: Path, pause: Pause) -> str:
    """Returns the path of a SIF file. Those that have to be made are kept in the state directory, for every node."""
    if archive.endswith(ledger.SIF) or os.path.isdir(archive):
        return archive
    source = _identity(archive) if archive else text.long_digest(name)
    target = state / ledger.FOLDER / f"{text.slug(os.path.basename(name))}-{source}{ledger.SIF}"
    with transfer.turn(str(target), name, pause):
        if not fresh.exists(target):
            origin = f"docker-archive:{archive}" if archive else f"docker://{name}"
            _build(program, origin, target, Ledger(state), pause)
    os.utime(target)
    return str(target)


def _bring(engine: Engine, name: str, archive: str, notes: Ledger, pause: Pause) -> Image:
    ours = notes.ours(engine)
    rows = engine.answer("images", "--all", "--no-trunc", "--format={{.Repository}}:{{.Tag}} {{.ID}}").splitlines()
    theirs = [row.split() for row in rows if ledger.stem(row.split()[-1]) not in ours]
    arrived = _load(engine, archive, pause) if archive else _pull(engine, name, pause)
    for image in arrived:
        for tag, earlier in theirs:  # a load takes its names from whichever image has them
            if tag in image.names and ledger.stem(earlier) != ledger.stem(image.id):
                engine.call("tag", earlier, tag)
        is_brought = all(ledger.stem(earlier) != ledger.stem(image.id) for _, earlier in theirs)
        source = _identity(archive) if archive and len(arrived) == 1 else "named"
        notes.add(engine, ledger.look_up(engine, image.id) or image, source, is_brought=is_brought)
    if len(arrived) > 1:
        raise UsageError(f"{archive} holds {len(arrived)} images. Save only the one that is to run.")
    return arrived[0]


def _pull(engine: Engine, name: str, pause: Pause) -> list[Image]:
    transfer.run([*engine.argv, "pull", "--", name], engine.environment(), f"pulling {name}", pause)
    engine.call("tag", name, name)  # it stamps this copy with the time, which a later pull of somebody's would lack
    return _found(engine, [name])


def _load(engine: Engine, archive: str, pause: Pause) -> list[Image]:
    with open(archive, "rb", buffering=0) as file:
        argv = [*_unpacking(os.pread(file.fileno(), 4, 0)), *engine.argv, "load"]
        said = transfer.run(argv, engine.environment(), f"loading {archive}", pause, file.fileno())
    listed = ",".join(re.findall(r"(?m)^Loaded image(?: ID|\(s\))?: (\S+)", said))
    return _found(engine, [name for name in listed.split(",") if name])


def _unpacking(magic: bytes) -> list[str]:
    """Where this node lacks the program, the engine may still know the format."""
    found = programs.find(_UNPACKERS[magic]) if magic in _UNPACKERS else None
    return ["bash", "-c", _THROUGH, found] if found else []


def _found(engine: Engine, names: list[str]) -> list[Image]:
    found = {image.id: image for name in names if (image := ledger.look_up(engine, name))}
    if not found:
        raise Unreachable(f"{engine.kind} has reported no trouble, but does not have the image.")
    return list(found.values())


def _build(program: str, source: str, target: Path, notes: Ledger, pause: Pause) -> None:
    draft = target.with_name(f"draft-{files.new_token()}{ledger.SIF}")  # one that a kill leaves ages out as any image
    notes.add_file(draft)
    try:
        argv = [program, "build", "--disable-cache", str(draft), source]
        transfer.run(argv, os.environ, f"converting {source}", pause)
        notes.add_file(target)
        os.replace(draft, target)
    except transfer.DiskFull as error:  # that disk may be everybody's
        raise Unreachable(*error.args) from None
    except Unreachable as error:
        if source.startswith("docker-archive:"):
            raise UsageError(f"converting {source} failed.", *error.args[1:]) from None
        raise
    finally:
        with trace.ignoring(OSError):
            notes.remove_file(draft)


def _identity(archive: str) -> str:
    """Reading the whole of it for a checksum would take as long as loading it."""
    status = fresh.status(Path(archive)) or os.stat(archive)
    return text.long_digest(repr((os.path.realpath(archive), status.st_ino, status.st_size, status.st_mtime_ns)))
