"""Answer requests about images. A tag that the job has made means its own image in each, and no reply shows a pin."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from http import HTTPStatus
from typing import Any

from aicrun import locks, trace
from aicrun.containers import daemon, facts
from aicrun.containers.engine import Answer
from aicrun.containers.gate import containers, pulls, resources, specs
from aicrun.containers.gate.specs import Document
from aicrun.containers.gate.view import JobView
from aicrun.containers.gate.wire import Call, Streamed, is_on
from aicrun.containers.images import archive, pins, pruning
from aicrun.containers.images.job_images import JobImages, NoSuchImage, TagUse
from aicrun.containers.images.store import Image
from aicrun.errors import AicrunError, describe
from aicrun.records import nfs
from aicrun.waiting import Wait

_IMAGE = re.compile(r"/images/(.+)/(json|history|tag|push|get)")
_FIRST_WITH_EMPTY_LISTS = (1, 43)  # older APIs write <none> for an image with no name


def serve(call: Call, job: JobImages) -> Answer | None:
    """Answer a request about images. Return None if it has been answered, or is to be passed on."""
    if call.is_libpod and call.method != "DELETE" and call.path != "/images/prune":
        return None  # Podman's own API has streams and names of its own.
    if handler := _FIXED.get((call.method, call.path)):
        return handler(call, job)
    if call.method == "DELETE" and call.path.startswith("/images/"):
        if call.parameter("platforms"):
            return _removal(call, []) if pruning.spares(job, pruning.PLATFORMS) else None
        force = call.flag("force")
        words = [call.path.removeprefix("/images/")]
        if call.is_libpod and words == ["remove"]:
            words = [value for key, value in call.query if key == "images"]
        return _removal(call, [line for word in words for line in pruning.remove(job, word, force=force).lines])
    if about := _IMAGE.fullmatch(call.path):
        verbs = {"json": _describe, "history": _describe, "tag": _tag, "push": _push, "get": _save_one}
        return verbs[about[2]](call, job, about[1])
    return None


def create_container(call: Call, view: JobView, job: JobImages) -> Answer:
    """Create a container from the job's image: by the plain tag where that names it, so that all see the same."""
    document = specs.parse(call.body())
    for mount in specs.items(specs.field(document, "HostConfig", dict), "Mounts", dict):
        if specs.field(mount, "Type", str) == "image":
            specs.put(mount, "Source", job.resolve(specs.field(mount, "Source", str)))
            call.replace_body(document)
    word = specs.field(document, "Image", str)
    job.note_use(word)
    if call.is_libpod or not (ours := job.pinned(word)):
        return containers.create(call, view)
    query, plain = list(call.query), job.store.inspect(word)
    if plain and plain.id == ours.id:
        answer = containers.create(call, view)
        made = view.inspect(answer.json()["Id"]) if answer.is_ok else None
        if made and (made.inspection or {}).get("Image") != ours.id:  # The tag has moved just now.
            view.remove(made)
        elif answer.status != HTTPStatus.NOT_FOUND:
            return answer
    specs.put(document, "Image", job.pin(job.store.tag_of(word) or "").name)
    call.query = query
    call.replace_body(document)
    return containers.create(call, view)


def resolve_filters(call: Call, job: JobImages, *keys: str) -> dict[str, list[str]]:
    """Put the job's own images in the filters with these keys, and return all filters."""
    filters = resources.filters_of(call)
    if resolved := {key: [_meant(job, word) for word in filters[key]] for key in keys if key in filters}:
        call.set_parameter("filters", json.dumps(filters | resolved))
    return filters | resolved


def _meant(job: JobImages, word: str) -> str:
    try:
        return job.resolve(word)
    except NoSuchImage:
        return pins.owner_of(job.scope).name


def _list(call: Call, job: JobImages) -> Answer:
    """List the images as the job sees them. The engine would apply filters on names to the plain tags, so we do."""
    filters = resolve_filters(call, job, "before", "since")
    patterns = [*filters.pop("reference", ()), *filter(None, [call.parameter("filter")])]
    dangling = {is_on(value) for value in filters.pop("dangling", ())}
    call.set_parameter("filter", None)
    call.set_parameter("filters", json.dumps({key: dict.fromkeys(values, True) for key, values in filters.items()}))
    if not (answer := call.send()).is_ok:
        return answer
    now, shows_all = job.snapshot(), call.flag("all")
    shown = []
    for entry in answer.json():
        image = Image.described(entry)
        tags = job.tags_on(image, now.pinned.get)
        digests = _digests(job, image, tags)
        is_intermediate = not (tags or digests) and image.id in now.parents and not (shows_all or patterns)
        if pruning.is_ours(image) or is_intermediate or dangling == {bool(tags)}:
            continue
        if patterns:
            tags, digests = ([name for name in names if _matches(name, patterns)] for names in (tags, digests))
        if tags or digests or not patterns:
            shown.append(entry | _names(call, tags, digests))
    return Answer.of(answer.status, shown)


def _names(call: Call, tags: list[str], digests: list[str]) -> Document:
    version = tuple(map(int, re.findall("[0-9]+", call.prefix)))
    if version and version < _FIRST_WITH_EMPTY_LISTS and not (tags or digests):
        return {"RepoTags": ["<none>:<none>"], "RepoDigests": ["<none>@<none>"]}
    return {"RepoTags": tags, "RepoDigests": digests}


def _digests(job: JobImages, image: Image, tags: list[str]) -> list[str]:
    """Return the digests that the job sees on an image. In containerd's store each of its tags has one."""
    of_tags = [f"{pins.repository_of(tag)}@{image.id}" for tag in tags if daemon.has_containerd_store(job.store.engine)]
    return list(dict.fromkeys([*of_tags, *image.digests]))


def _matches(name: str, patterns: list[str]) -> bool:
    """Match as Go's path.Match does, in which no wildcard stands for a slash."""

    def fits(text: str, pattern: str) -> bool:
        parts, wanted = text.split("/"), pattern.replace("[^", "[!").split("/")
        return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))

    spellings = {name, re.sub(r"^docker\.io/(library/)?", "", name)}  # Podman lists the long one.
    return any(fits(text, p) for one in spellings for text in (one, pins.repository_of(one)) for p in patterns)


def _describe(call: Call, job: JobImages, word: str) -> Answer:
    verb = call.path.rpartition("/")[2]
    call.path = f"/images/{job.resolve(word)}/{verb}"
    if not (answer := call.send()).is_ok:
        return answer
    said = answer.json()

    def tags_among(names: list[str] | None) -> list[str] | None:
        image = Image.described({"Id": "", "RepoTags": names})
        return names and [*job.tags_on(image, lambda tag: job.store.inspect(job.pin(tag).name)), *image.digests]

    if verb == "history":
        return Answer.of(answer.status, [step | {"Tags": tags_among(step.get("Tags"))} for step in said])
    if _is_stale_for_compose(call, job, image := Image.described(said)):
        raise NoSuchImage(f"No such image: {word}")
    tags = tags_among(said.get("RepoTags"))
    return Answer.of(answer.status, said | {"RepoTags": tags, "RepoDigests": _digests(job, image, tags or [])})


def _is_stale_for_compose(call: Call, job: JobImages, image: Image) -> bool:
    """Return whether a compose that has passed the shims by must build this image anew, for the run's worktree.

    The API does not show which services have `build:`, so this goes by the labels that compose has put on the image.
    """
    is_composes, record = any(name.startswith("com.docker.compose.") for name in image.labels), job.owner.record
    if not (is_composes and record and "compose" in call.header("user-agent")):
        return False
    is_known = image.digests or any(pin.scope == job.scope for pin in image.pins)
    has_worktree = any(nfs.exists(one.path / "worktree.json") for one in (record, record.root))
    return has_worktree and not (is_known or job.owner.facts.has(facts.COMPOSE_BY_NAME))


def _tag(call: Call, job: JobImages, word: str) -> Answer | None:
    if not (source := job.pinned(word) or job.store.inspect(word)):
        return None
    call.path = f"/images/{source.id}/tag"
    return _naming(call, job, lambda answer: source.id)


def _commit(call: Call, job: JobImages) -> Answer:
    return _naming(call, job, lambda answer: str(answer.json()["Id"]))


def _naming(call: Call, job: JobImages, id_from: Callable[[Answer], str]) -> Answer:
    names = _named_by(call, "repo")
    job.prepare_to_pin()
    with job.use_tags(writes=names) as use:
        if (answer := call.send()).is_ok:
            use.made(id_from(answer), names)
    return answer


def _named_by(call: Call, parameter: str) -> list[str]:
    name, tag = call.parameter(parameter), call.parameter("tag")
    if name and tag:
        name = pins.repository_of(name) + ("@" if ":" in tag else ":") + tag
    return [name] if name else []


def _build(call: Call, job: JobImages) -> None:
    tags = [value for key, value in call.query if key == "t"]

    def pin(use: TagUse, said: list[Document]) -> None:
        ids = [line["aux"]["ID"] for line in said if isinstance(line.get("aux"), dict) and "ID" in line["aux"]]
        ids = ids or [line["stream"].strip() for line in said if "stream" in line]  # all that a quiet build says
        for stage in set(ids[:-1]) - job.snapshot().parents:
            use.made(stage)
        if (ids or tags) and not _is_exported_elsewhere(call):
            use.built(ids[-1] if ids else tags[0], tags)

    job.prepare_to_pin()
    pulls.add_logins(call, job.owner)
    is_classic = call.parameter("version") != "2"
    with (
        job.use_tags(writes=tags, reads=lambda tag: True, lasting=is_classic) as use,
        job.exporting(() if is_classic else tags),
    ):
        _follow(call, call.streamed(), use, pin)


def _is_exported_elsewhere(call: Call) -> bool:
    return any(output.get("Type") not in ("moby", "image") for output in json.loads(call.parameter("outputs") or "[]"))


def _pull_or_import(call: Call, job: JobImages) -> None:
    is_pull = bool(call.parameter("fromImage"))
    names = _named_by(call, "fromImage" if is_pull else "repo")

    def pin(use: TagUse, said: list[Document]) -> None:
        statuses = [str(line.get("status", "")) for line in said]
        if not is_pull:
            use.made(statuses[-1].strip(), names)
            return
        digests = [status.removeprefix("Digest: ") for status in statuses if status.startswith("Digest: ")]
        pulled = names
        if names[0] == pins.repository_of(names[0]):  # every tag of it
            begun = (line for line in said if str(line.get("status")).startswith("Pulling from"))
            pulled = [f"{names[0]}:{line['id']}" for line in begun] or names
        for name, digest in zip(pulled, itertools.chain(digests, itertools.repeat("")), strict=False):
            use.pulled(name, digest)

    job.prepare_to_pin()
    with job.use_tags(writes=() if is_pull else names) as use:
        _follow(call, pulls.streamed(call, job.owner, names[0]) if is_pull else call.streamed(), use, pin)


def _load(call: Call, job: JobImages) -> None:
    saved: list[archive.Saved] = []

    def pin(use: TagUse, said: list[Document]) -> None:
        use.loaded(archive.loaded_names("\n".join(str(line.get("stream", "")) for line in said)), saved)

    job.prepare_to_pin()
    # containerd's store gives an archive in the older format an id that it does not state, so only its tag tells.
    is_alone = daemon.has_containerd_store(job.store.engine)
    lock = locks.acquire("docker load", Wait("another job's load")) if is_alone else contextlib.nullcontext()
    with lock, job.use_tags() as use:
        _follow(call, call.streamed(lambda body: saved.extend(archive.contents(body, seekable=False))), use, pin)


def _follow(call: Call, sent: Streamed, use: TagUse, pin: Callable[[TagUse, list[Document]], None]) -> None:
    """Pass a stream of progress on. If it reports no error, `pin` is called before the client sees its end."""

    def passing(blocks: Iterator[bytes]) -> Iterator[bytes]:
        said: list[Document] = []
        rest = b""
        for block in blocks:
            yield block
            *lines, rest = (rest + block).split(b"\n")
            said += filter(_matters, map(_parsed, lines))
        said += filter(_matters, [_parsed(rest)])
        try:
            if not any("error" in line or "errorDetail" in line for line in said):
                pin(use, said)
        except AicrunError as error:
            message = f"aicrun: {describe(error)}"
            yield json.dumps({"errorDetail": {"message": message}, "error": message}).encode() + b"\r\n"
        use.end()

    with sent as (head, blocks):
        call.stream(head, passing(blocks) if head.is_ok else blocks)


def _parsed(line: bytes) -> Document:
    with trace.ignoring(ValueError):  # A line that is no JSON reports nothing.
        return found if isinstance(found := json.loads(line), dict) else {}
    return {}


def _matters(line: Document) -> bool:
    """Return whether a line is worth keeping. A build's output and the progress bars can be very long."""
    is_output = "stream" in line and not re.match("Loaded image|sha256:[0-9a-f]{64}$", str(line["stream"]))
    return bool(line) and not (is_output or line.get("progress") or line.get("id") == "moby.buildkit.trace")


def _push(call: Call, job: JobImages, word: str) -> None:
    tag = call.parameter("tag")
    _send_by_name(call, job, [f"{pins.repository_of(word)}:{tag}" if tag else word])


def _save_one(call: Call, job: JobImages, word: str) -> None:
    _send_by_name(call, job, [word])


def _save(call: Call, job: JobImages) -> None:
    _send_by_name(call, job, [value for key, value in call.query if key in ("names", "references")])


def _send_by_name(call: Call, job: JobImages, words: list[str]) -> None:
    """Pass on a save or push while its tags name the job's images. A name with no tag means all of them.

    The name goes into the archive or registry, so no pin can stand in for it.
    """
    tagged = [word for word in words if word != pins.repository_of(word)]
    tags = {job.store.tag_of(word) for word in tagged if job.pinned(word)}
    repositories = {pins.repository_of(job.store.tag_of(word) or "") for word in words if word not in tagged}
    with job.use_tags(reads=lambda tag: tag in tags or pins.repository_of(tag) in repositories) as use:
        if not use.reads:
            call.pass_on()
            return

        def passing(first: bytes, rest: Iterator[bytes]) -> Iterator[bytes]:
            yield first
            yield from rest
            use.end()

        with call.streamed() as (head, blocks):
            first = next(blocks, b"")
            use.must_be_in_place()
            call.stream(head, passing(first, blocks))


def _prune(call: Call, job: JobImages) -> Answer:
    filters = resources.filters_of(call)
    tagged_too = call.flag("all") or not all(map(is_on, filters.get("dangling", ())))
    freed = pruning.prune(job, filters, tagged_too=tagged_too)
    if call.is_libpod:
        return Answer.of(HTTPStatus.OK, [{"Id": what, "Size": 0} for how, what in freed.lines if how == "Deleted"])
    report = {"ImagesDeleted": [{how: what} for how, what in freed.lines] or None, "SpaceReclaimed": freed.size}
    return Answer.of(HTTPStatus.OK, report)


def _removal(call: Call, lines: list[tuple[str, str]]) -> Answer:
    if call.is_libpod:
        report: Any = {key: [what for how, what in lines if how == key] for key in ("Untagged", "Deleted")}
        return Answer.of(HTTPStatus.OK, report | {"ExitCode": 0})
    return Answer.of(HTTPStatus.OK, [{how: what} for how, what in lines])


def _prune_cache(call: Call, job: JobImages) -> Answer | None:
    nothing = Answer.of(HTTPStatus.OK, {"CachesDeleted": None, "SpaceReclaimed": 0})
    return nothing if pruning.spares(job, pruning.BUILD_CACHE) else None


def _follow_buildkit(call: Call, job: JobImages) -> None:
    from aicrun.containers.gate import buildkit  # Its libraries would slow the gate's start.

    buildkit.follow(call, job)


_FIXED: dict[tuple[str, str], Callable[[Call, JobImages], Answer | None]] = {
    ("GET", "/images/json"): _list,
    ("GET", "/images/get"): _save,
    ("POST", "/images/create"): _pull_or_import,
    ("POST", "/images/load"): _load,
    ("POST", "/images/prune"): _prune,
    ("POST", "/commit"): _commit,
    ("POST", "/build"): _build,
    ("POST", "/build/prune"): _prune_cache,
    ("POST", "/grpc"): _follow_buildkit,
    ("PRI", "/*"): _follow_buildkit,
}
