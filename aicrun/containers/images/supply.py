"""Having an image ready on this node. One that is there is used as it is, as `docker run` would."""

import io
import os
import re
from pathlib import Path
from typing import NoReturn

from aicrun import programs, text, trace
from aicrun.containers.engine import Engine
from aicrun.containers.images import archive, ledger, store, transfer
from aicrun.containers.images.job_images import JobImages, NoSuchImage
from aicrun.containers.images.ledger import Image, Ledger
from aicrun.containers.images.store import Store
from aicrun.errors import Unreachable, UsageError
from aicrun.records import files, nfs
from aicrun.schedulers.base import Pause

# Few engines unpack zstd, and some need a program on the daemon's PATH for xz.
_UNPACKERS = {b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zX": "xz"}
_THROUGH = 'set -o pipefail; "$0" -dc | "$@"'


def for_engine(engine: Engine, name: str, path: str, job: JobImages, state: Path, pause: Pause) -> str:
    """Return the image's id, so that nobody's retagging changes what runs. `path` is an archive's, or empty."""
    notes = Ledger(state)
    image = _of_archive(engine, path, notes, pause) if path else _named(engine, job, name)
    if not image:
        with transfer.turn(f"{engine.kind} {name}", name, pause):
            image = _named(engine, job, name) or _pull(engine, job, name, notes, pause)
    notes.use(image)
    return image.id


def for_apptainer(program: str, name: str, path: str, state: Path, pause: Pause) -> str:
    """Returns the path of a SIF file. Those that have to be made are kept in the state directory, for every node."""
    if path.endswith(ledger.SIF) or os.path.isdir(path):
        return path
    source = _identity(path) if path else text.long_digest(name)
    target = state / ledger.FOLDER / f"{text.slug(os.path.basename(name))}-{source}{ledger.SIF}"
    with transfer.turn(str(target), name, pause):
        if not nfs.exists(target):
            _build(program, name, path, target, Ledger(state), pause)
    os.utime(target)
    return str(target)


def _named(engine: Engine, job: JobImages, name: str) -> Image | None:
    with trace.ignoring(NoSuchImage):  # the job has removed the tag, so as to pull it anew
        return ledger.look_up(engine, job.resolve(name))
    return None


def _pull(engine: Engine, job: JobImages, name: str, notes: Ledger, pause: Pause) -> Image:
    job.prepare_to_pin()
    ours = notes.ours(engine)
    with job.turn() as turn:
        # The client pulls, since only it knows the user's logins and credential helpers.
        done = transfer.run([*engine.argv, "pull", "--", name], engine.environment(), f"pulling {name}", pause)
        if done.failed:
            raise done.error(engine, name)
        # Its pin also stamps this copy with the time, which a later pull of somebody's would lack.
        image_id = turn.pulled(name, "".join(re.findall(r"(?m)^Digest: (\S+)", done.said)[-1:]))
    image = _first(engine, [image_id]) or _missing(engine)
    notes.add(engine, image, "named", is_brought=image.id not in turn.before.images or ledger.stem(image.id) in ours)
    return image


def _of_archive(engine: Engine, path: str, notes: Ledger, pause: Pause) -> Image:
    """Return the image that the archive itself names. The ledger only spares a second reading of the same file."""
    source = _identity(path)
    if image := _ready(engine, notes.from_archive(source)):
        return image
    with transfer.turn(f"{engine.kind} {source}", path, pause), open(path, "rb", buffering=0) as file:
        if image := _ready(engine, notes.from_archive(source)):
            return image
        saved = _contents(file, pause)
        _must_be_one(path, len(saved))
        ids = [image_id for one in saved for image_id in one.ids]
        # A load takes its tags from whichever image has them, so loads take turns until they have given them back.
        with transfer.turn(f"{engine.kind} load", "an archive", pause):
            ours, before = notes.ours(engine), Store(engine).listing()
            image = _ready(engine, ids) or _load(engine, file, ids, before, pause)
            is_brought = ledger.stem(image.id) in ours or all(earlier.id != image.id for earlier in before)
            notes.add(engine, image, source, is_brought=is_brought)
    return image


def _contents(file: io.FileIO, pause: Pause) -> list[archive.Saved]:
    """Read the archive's list of images. That takes long if it is compressed, so signals are heard meanwhile."""

    class Pausing(io.BufferedReader):
        def read(self, size: int | None = -1, /) -> bytes:
            pause(0)
            return super().read(size)

    reader = Pausing(file)
    try:
        return archive.contents(reader, seekable=True)
    finally:
        reader.detach().seek(0)


def _load(engine: Engine, file: io.FileIO, ids: list[str], before: list[store.Image], pause: Pause) -> Image:
    argv = [*_unpacking(os.pread(file.fileno(), 4, 0)), *engine.argv, "load"]
    done = transfer.run(argv, engine.environment(), f"loading {file.name}", pause, file.fileno())
    names = archive.loaded_names(done.said)
    if done.failed and not names:
        raise done.error(engine)
    by_id = _first(engine, ids)
    by_name = {image.id: image for name in names if (image := ledger.look_up(engine, name))}
    arrived = [by_id] if by_id else list(by_name.values())
    for image in arrived:
        for earlier in before:
            for tag in set(earlier.names) & set(image.names) if earlier.id != image.id else ():
                engine.call("tag", earlier.id, tag)
    if done.failed:
        for image_id in {image.id for image in arrived} - {earlier.id for earlier in before}:
            with trace.ignoring(Unreachable):  # If it stays, the next run sees that it is not unpacked.
                _discard(Store(engine), image_id)
        raise done.error(engine)
    _must_be_one(str(file.name), len(arrived))
    return _first(engine, [image.id for image in arrived]) or _missing(engine)


def _discard(images: Store, image_id: str) -> None:
    if image := images.inspect(image_id):
        for name in image.plain_names or [image_id]:
            images.delete(name)


def _must_be_one(path: str, count: int) -> None:
    if count > 1:
        raise UsageError(f"{path} holds {count} images. Save only the one that is to run.")


def _unpacking(magic: bytes) -> list[str]:
    """Where this node lacks the program, the engine may still know the format."""
    found = programs.find(_UNPACKERS[magic]) if magic in _UNPACKERS else None
    return ["bash", "-c", _THROUGH, found] if found else []


def _first(engine: Engine, names: list[str]) -> Image | None:
    return next(filter(None, (ledger.look_up(engine, name) for name in names)), None)


def _ready(engine: Engine, ids: list[str]) -> Image | None:
    """Return the first of these images that the engine has, unless a load has left it half done."""
    image = _first(engine, ids)
    return image if image and Store(engine).is_unpacked(image.id) else None


def _missing(engine: Engine) -> NoReturn:
    raise Unreachable(f"{engine.kind} has reported no trouble, but does not have the image.")


def _build(program: str, name: str, path: str, target: Path, notes: Ledger, pause: Pause) -> None:
    source = f"docker-archive:{path}" if path else f"docker://{name}"
    draft = target.with_name(f"draft-{files.new_token()}{ledger.SIF}")  # one that a kill leaves ages out as any image
    notes.add_file(draft)
    try:
        argv = [program, "build", "--disable-cache", str(draft), source]
        if (done := transfer.run(argv, os.environ, f"converting {source}", pause)).failed:
            raise done.error(None, "" if path else name)
        notes.add_file(target)
        os.replace(draft, target)
    except transfer.DiskFull as error:  # that disk may be everybody's
        raise Unreachable(*error.args) from None
    finally:
        with trace.ignoring(OSError):
            notes.remove_file(draft)


def _identity(path: str) -> str:
    """Return a name for the file as it is now. Any write changes its ctime, which no program can set back."""
    status = nfs.status(Path(path)) or os.stat(path)
    facts = (os.path.realpath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return text.long_digest(repr(facts))
