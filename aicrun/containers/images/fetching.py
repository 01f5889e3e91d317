"""Fetch the image of --in-image: pull, load or convert it, and say whose fault a failure is.

An image that the node has is used as it is, as by `docker run`. Jobs that start together fetch it once.
"""

import io
import os
import re
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from aicrun import fs, locks, messages, programs, secrets, text, trace
from aicrun.clock import Timer
from aicrun.containers import logins, registries
from aicrun.containers.engine import Denied, Engine
from aicrun.containers.images import archive, cache
from aicrun.containers.images.cache import CachedImage, ImageCache
from aicrun.containers.images.job_images import JobImages, NoSuchImage
from aicrun.containers.images.retrying import Retries
from aicrun.containers.images.store import Image, Store
from aicrun.containers.owner import Owner
from aicrun.errors import AicrunError, Unreachable, UsageError
from aicrun.records import files, nfs
from aicrun.waiting import Pause, Wait

_TELL_EVERY = 10
_STATUS = r"(?:HTTP|code|registry|:) "
# An engine has one status for nearly all of these, so only its words tell them apart. The first that fits counts.
_CAUSES = {
    "disk": r"no space left|disk quota exceeded",
    "site": r"authorization denied by plugin",
    "engine": r"error during connect",
    "registry": rf"{_STATUS}(429|5\d\d)\b|toomanyrequests|dial (tcp|udp)",
    "login": rf"{_STATUS}40[13]\b|(?<!permission)\sdenied\b|\sunauthorized\b|\scredentials\b|username/password",
    "name": rf"{_STATUS}404\b|(?<!executable file) not found|(manifest|name) unknown|does not exist"
    r"|reference format|no matching manifest|short-name|no image found",
}
_NOT_UNPACKED = "\nError unpacking image "  # With containerd's image store, `docker load` says so and exits 0.
# Few engines unpack zstd, and some need a program on the daemon's PATH for xz.
_UNPACKERS = {b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zX": "xz"}
_THROUGH = 'set -o pipefail; "$0" -dc | "$@"'


class DiskFull(Unreachable):
    """The one trouble with an image that is the node's."""


def for_engine(engine: Engine, name: str, path: str, job: JobImages, state: Path, pause: Pause) -> str:
    """Return the image's id, so that nobody's retagging changes what runs. `path` is an archive's, or empty."""
    notes = ImageCache(state)
    image = _of_archive(engine, path, notes, pause) if path else _named(engine, job, name)
    if not image:
        with _lock(f"{engine.kind} {name}", name, pause):
            image = _named(engine, job, name) or _pull(engine, job, name, notes, pause)
    notes.use(image.id)
    return image.id


def for_apptainer(program: str, name: str, path: str, owner: Owner, pause: Pause) -> str:
    """Return the path of a SIF file. One that has to be made goes into the state directory, for every node."""
    if path.endswith(cache.SIF) or os.path.isdir(path):
        return path
    state = owner.context.settings.path("state_dir")
    source = _identity(path) if path else text.long_digest(name)
    target = state / cache.FOLDER / f"{text.slug(os.path.basename(name))}-{source}{cache.SIF}"
    with _lock(str(target), name, pause):
        if not nfs.exists(target):
            _build(program, name, path, target, owner, pause)
    os.utime(target)
    return str(target)


def _named(engine: Engine, job: JobImages, name: str) -> CachedImage | None:
    with trace.ignoring(NoSuchImage):  # The job has removed the tag, so as to pull it anew.
        return cache.look_up(engine, job.resolve(name))
    return None


def _pull(engine: Engine, job: JobImages, name: str, notes: ImageCache, pause: Pause) -> CachedImage:
    """Pull an image, pin it for the job, and write its note."""
    job.prepare_to_pin()
    ours = notes.ours(engine)
    with job.use_tags() as use:
        # The client pulls, since only it knows the user's logins and credential helpers.
        done = _download([*engine.argv, "pull", "--", name], engine, name, f"pulling {name}", job.owner, pause)
        if done.failed:
            raise done.error(engine, name)
        # Its pin also stamps this copy with the time, which a later pull of somebody's would lack.
        image_id = use.pulled(name, "".join(re.findall(r"(?m)^Digest: (\S+)", done.said)[-1:]))
    image = _first(engine, [image_id]) or _missing(engine)
    notes.add(engine, image, "named", is_brought=image.id not in use.before.images or cache.short_id(image.id) in ours)
    return image


def _of_archive(engine: Engine, path: str, notes: ImageCache, pause: Pause) -> CachedImage:
    """Return the image that the archive itself names. The cache only spares a second reading of the same file."""
    source = _identity(path)
    if image := _ready(engine, notes.from_archive(source)):
        return image
    with _lock(f"{engine.kind} {source}", path, pause), open(path, "rb", buffering=0) as file:
        if image := _ready(engine, notes.from_archive(source)):
            return image
        saved = _contents(file, pause)
        _must_be_one(path, len(saved))
        ids = [image_id for one in saved for image_id in one.ids]
        # A load takes its tags from whichever image has them. The next must wait until they are given back.
        with _lock(f"{engine.kind} load", "an archive", pause):
            ours, before = notes.ours(engine), Store(engine).listing()
            image = _ready(engine, ids) or _load(engine, file, ids, before, pause)
            is_brought = cache.short_id(image.id) in ours or all(earlier.id != image.id for earlier in before)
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


def _load(engine: Engine, file: io.FileIO, ids: list[str], before: list[Image], pause: Pause) -> CachedImage:
    """Load an archive, give back the tags that it has taken from other images, and return its image."""
    argv = [*_unpacking(os.pread(file.fileno(), 4, 0)), *engine.argv, "load"]
    done = _transfer(argv, engine.environment(), f"loading {file.name}", pause, file.fileno())
    names = archive.loaded_names(done.said)
    if done.failed and not names:
        raise done.error(engine)
    by_id = _first(engine, ids)
    by_name = {image.id: image for name in names if (image := cache.look_up(engine, name))}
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
    """Remove an image that a failed load has left."""
    if image := images.inspect(image_id):
        for name in image.plain_names or [image_id]:
            images.delete(name)


def _must_be_one(path: str, count: int) -> None:
    if count > 1:
        raise UsageError(f"{path} holds {count} images. Save only the one that is to run.")


def _unpacking(magic: bytes) -> list[str]:
    """Return the words that pipe an archive through its unpacker. Without one, the engine may know the format."""
    found = programs.find(_UNPACKERS[magic]) if magic in _UNPACKERS else None
    return ["bash", "-c", _THROUGH, found] if found else []


def _first(engine: Engine, names: list[str]) -> CachedImage | None:
    return next(filter(None, (cache.look_up(engine, name) for name in names)), None)


def _ready(engine: Engine, ids: list[str]) -> CachedImage | None:
    """Return the first of these images that the engine has, unless a load has left it half done."""
    image = _first(engine, ids)
    return image if image and Store(engine).is_unpacked(image.id) else None


def _missing(engine: Engine) -> NoReturn:
    raise Unreachable(f"{engine.kind} has reported no trouble, but does not have the image.")


def _build(program: str, name: str, path: str, target: Path, owner: Owner, pause: Pause) -> None:
    """Convert an image or archive to a SIF file, which appears whole or not at all."""
    source = f"docker-archive:{path}" if path else f"docker://{name}"
    draft = target.with_name(f"draft-{files.new_token()}{cache.SIF}")  # If a kill leaves it, it ages as any image.
    notes = ImageCache(owner.context.settings.path("state_dir"))
    notes.add_file(draft)
    try:
        argv = [program, "build", "--disable-cache", str(draft), source]
        doing = f"converting {source}"
        done = _transfer(argv, os.environ, doing, pause) if path else _download(argv, None, name, doing, owner, pause)
        if done.failed:
            raise done.error(None, "" if path else name)
        notes.add_file(target)
        os.replace(draft, target)
    except DiskFull as error:  # That disk may be everybody's, so the node is not to blame.
        raise Unreachable(*error.args) from None
    finally:
        with trace.ignoring(OSError):  # It has its note, so it goes with age.
            notes.remove_file(draft)


def _identity(path: str) -> str:
    """Return a name for the file as it is now. Any write changes its ctime, which no program can set back."""
    status = nfs.status(Path(path)) or os.stat(path)
    facts = (os.path.realpath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return text.long_digest(repr(facts))


class Outcome(NamedTuple):
    """How one pull, load or conversion has ended."""

    doing: str
    said: str
    failed: bool

    @property
    def complaint(self) -> str:
        return "\n".join(self.said.strip().splitlines()[-2:])[-2000:]

    @property
    def cause(self) -> str | None:
        texts = ((cause, words, self.said if cause == "disk" else self.complaint) for cause, words in _CAUSES.items())
        return next((cause for cause, words, said in texts if re.search(words, said, re.IGNORECASE)), None)

    def error(self, engine: Engine | None, image: str = "") -> AicrunError:
        """Return the error that says whose fault it was. `engine` is None for apptainer, and `image` for an archive."""
        last, cause, failed = self.complaint, self.cause, f"{self.doing} failed:"
        if cause == "disk":
            return DiskFull(f"{failed} the disk is full.", last)
        if cause == "site":
            return Denied(f"{failed} this site's engine does not allow it.", last, "Ask its admin.")
        if cause == "engine" or (engine and not _answers(engine)):
            return Unreachable(f"{failed} the engine cannot be reached.", last)
        if not image:
            return UsageError(f"{failed} it is no archive of an image, or a damaged one.", last)
        if cause == "login":
            return UsageError(f"{failed} it needs a login, or there is no such image.", last, _login(image))
        if cause == "name":
            return UsageError(f"{failed} there is no such image.", last)
        return Unreachable(f"{failed} the registry cannot be reached.", last)


def _answers(engine: Engine) -> bool:
    try:
        return bool(engine.info())
    except Unreachable as error:
        return isinstance(error, Denied)


def _login(image: str) -> str:
    """Return the advice on how to log in to the image's registry."""
    registry = registries.registry_of(image)
    variable = f"{secrets.REGISTRY_LOGIN}=USER:PASSWORD@{registry}"
    return f"Where you start aicrun, run `docker login {registry}`, or export {variable}"


def _download(
    argv: Sequence[str], engine: Engine | None, image: str, doing: str, owner: Owner, pause: Pause
) -> Outcome:
    """Run a client that pulls, with the run's login if there is one, and again if the network fails."""
    env, context = engine.environment() if engine else dict(os.environ), owner.context
    registry, retries = registries.registry_of(image), Retries(image, context.settings.pull_retries, pause)
    ours = {host: login for host, login in logins.of(context, owner.record).items() if host == registry}
    while True:
        with logins.lend(ours, engine.kind if engine else "apptainer", argv, env, context) as lent:
            done = _transfer(argv, env | lent.variables, doing, pause, passed=lent.descriptors)
        if done.failed and ours and done.cause == "login":  # It may be stale, and the node's own good or needless.
            messages.note(f"{registry} has refused this run's login, so it is tried without")
            ours = {}
        elif not (done.failed and done.cause in ("registry", None) and retries.wait_if_due(done.complaint)):
            return done


def _lock(name: str, what: str, pause: Pause) -> locks.HostLock:
    return locks.acquire(name, Wait(f"another job to fetch {what}"), pause)


def _transfer(
    argv: Sequence[str],
    env: Mapping[str, str],
    doing: str,
    pause: Pause,
    stdin: int | None = None,
    passed: Sequence[int] = (),
) -> Outcome:
    """Run a transfer to its end. `stdin` is an archive, whose position shows the progress."""
    messages.note(doing)
    began, timer = time.monotonic(), Timer(_TELL_EVERY)
    with open(fs.memory_file("transfer"), "ab+", buffering=0) as output:

        def said() -> str:
            return os.fsdecode(fs.read(f"/proc/self/fd/{output.fileno()}", fs.MAX_REPLY))

        def meanwhile() -> None:
            pause(0)
            if timer.is_due():
                took = text.duration(round(time.monotonic() - began))
                messages.note(f"still {doing}: {_progress(said(), stdin)} after {took}")

        given = subprocess.DEVNULL if stdin is None else stdin
        child = programs.start(argv, env=env, stdin=given, stdout=output, stderr=output, pass_fds=passed)
        _await(child, meanwhile)
        return Outcome(doing, said(), failed=child.returncode != 0 or _NOT_UNPACKED in said())


def _await(child: "subprocess.Popen[bytes]", meanwhile: Callable[[], None]) -> None:
    try:
        while child.poll() is None:
            meanwhile()
            time.sleep(0.02)
    except BaseException:
        programs.end_group(child)
        raise


def _progress(said: str, archive: int | None) -> str:
    if archive is not None:
        return f"{100 * os.lseek(archive, 0, os.SEEK_CUR) // max(os.fstat(archive).st_size, 1)}% read"
    if layers := re.findall(r"(?m): (Pulling fs layer|Already exists)$", said):
        done = re.findall(r"(?m): (Pull complete|Already exists)$", said)
        return f"{len(done)} of {text.count(len(layers), 'layer')}"
    return said.strip().rpartition("\n")[2][:100] or "no answer yet"
