"""Finding the likely cause of a failure, from known messages in the log and from the kernel's OOM kills.

A cause is a hint. It never changes the exit code.
"""

import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

from aicrun import installation, messages, secrets, trace, waiting
from aicrun.containers import labels
from aicrun.containers.context import EngineUse
from aicrun.errors import AicrunError, UsageError
from aicrun.probe import Probe
from aicrun.records import files
from aicrun.records.record import Record
from aicrun.records.verdict import Blame, Finding
from aicrun.settings import Settings, parse_toml, read_toml

_HEAD_BYTES, _TAIL_BYTES = 1 << 20, 4 << 20  # a fault shows at start-up or near the end
_LINE_BYTES = 2000
_MAX_FINDINGS = 3
_BLAMES = get_args(Blame)

_OOM_ADVICE = 'Raise its --memory, or with limits = "job", the job\'s --mem.'


class Signature(NamedTuple):
    """A known message, and the cause that it points to. It is one entry of signatures.toml."""

    cause: str
    blame: Blame
    pattern: str
    summary: str
    advice: str = ""


def load(path: Path) -> list[Signature]:
    """Return the signatures in a file, or raise UsageError if it is malformed."""
    return _parse_signatures(read_toml(path), path)


def _parse_signatures(table: dict[str, Any], path: Path | str) -> list[Signature]:
    found = []
    if set(table) - {"signature"} or not isinstance(table.get("signature", []), list):
        raise UsageError(f"{path}: expected only [[signature]] tables.")
    for number, entry in enumerate(table.get("signature", []), 1):
        try:
            signature = files.decode(Signature, entry)
            re.compile(signature.pattern)
            if signature.blame not in _BLAMES:
                raise ValueError(f"blame must be one of {', '.join(_BLAMES)}")
        except (ValueError, re.error) as error:
            raise UsageError(f"{path}: signature {number}: {error}.") from None
        found.append(signature)
    return found


def signatures(settings: Settings) -> list[Signature]:
    """Return the site's signatures and then the built-in ones, so that the site's win."""
    name = "health/signatures.toml"
    built_in = _parse_signatures(parse_toml(installation.resource(name).decode(), name), name)
    try:
        return (load(settings.path("signatures")) if settings.signatures else []) + built_in
    except UsageError as error:
        messages.warn(str(error))
        return built_in


def scan(blocks: Iterable[str], known: list[Signature]) -> list[Finding]:
    """Return the first few findings in the signatures' order, with at most one for each cause and each line."""
    evidence: dict[Signature, str] = {}
    for block in blocks:
        for signature in known:
            waiting.note_progress()  # a long log takes seconds, and that is no hang
            if signature not in evidence and (match := re.search(signature.pattern, block)):
                start = max(block.rfind("\n", 0, match.start()) + 1, match.start() - 150)
                evidence[signature] = block[start : start + 400].partition("\n")[0].strip()
    found: list[Finding] = []
    for signature in known:
        line = evidence.get(signature)
        if line is not None and not any(f.cause == signature.cause or f.evidence == f"log: {line}" for f in found):
            found.append(Finding(signature.cause, signature.blame, signature.summary, f"log: {line}", signature.advice))
    return found[:_MAX_FINDINGS]


def learn_masks(path: str, start: int = 0) -> None:
    """Hide what a log asks GitHub to mask. All of it is read, since a secret may be quoted far from that line."""
    with open(path, "rb") as file:
        end = file.seek(0, 2)
        file.seek(start if start <= end else 0)
        while file.tell() < end and (block := file.read(_HEAD_BYTES)):
            secrets.learn_masks(block + file.readline(_HEAD_BYTES))
            waiting.note_progress()


def excerpts(path: str, start: int) -> Iterator[str]:
    """Yield the beginning and the end of what was written from `start` on, with no secrets and no long lines."""
    with open(path, "rb") as file:
        end = file.seek(0, 2)
        start = start if start <= end else 0
        parts = [(start, end - start)]
        if end - start > _HEAD_BYTES + _TAIL_BYTES:
            parts = [(start, _HEAD_BYTES), (end - _TAIL_BYTES, _TAIL_BYTES)]
        for at, size in parts:
            file.seek(at)
            yield _masked_and_wrapped(file.read(size))


def _masked_and_wrapped(block: bytes) -> str:
    with waiting.idle():  # millions of lines take seconds, and that is no hang
        lines = os.fsencode(secrets.masked(os.fsdecode(block))).splitlines()
        pieces = (line[i : i + _LINE_BYTES] for line in lines for i in range(0, len(line), _LINE_BYTES))
        return b"\n".join(pieces).decode(errors="replace")


def oom_kill_count() -> int:
    """Return how many processes of this host the kernel has killed for want of memory so far."""
    found = re.search(r"(?m)^oom_kill ([0-9]+)", Probe().read_or("/proc/vmstat"))
    return int(found[1]) if found else 0


def container_ooms(record: Record, count_before: int) -> list[Finding]:
    """Return a finding if one of this exec's containers ran out of memory. Its exit code is 137, as after any SIGKILL.

    Docker can miss such a kill. Then it shows as a SIGKILL that Docker has not sent, while the count has grown.
    """
    events = _container_events(record)
    sent = {actor["ID"] for action, actor in events if action == "kill"}
    unexplained = [a for _, a in events if a["Attributes"].get("exitCode") == "137" and a["ID"] not in sent]
    if killed := [actor for action, actor in events if action == "oom"]:
        evidence = "Docker reports an oom event"
    elif killed := unexplained if oom_kill_count() > count_before else []:
        evidence = "it died of SIGKILL, and the kernel's count of such kills has grown"
    else:
        return []
    summary = (
        f"container {killed[-1]['Attributes'].get('name')} ran out of memory, and the kernel killed a process in it."
    )
    return [Finding("container-oom", "code", summary, evidence, _OOM_ADVICE)]


def _container_events(record: Record) -> list[tuple[str, dict[str, Any]]]:
    """Return the ends and kills of this exec's containers, which may be gone. Docker remembers 256 events."""
    filters = [f"label={labels.EXEC}={record.header.token}", "event=oom", "event=die", "event=kill"]
    question = ["events", "--since=1", f"--until={time.time():.3f}", "--format={{json .}}"]
    question += [f"--filter={wanted}" for wanted in filters]
    found = []
    with trace.ignoring(AicrunError, OSError, ValueError):  # a verdict stands without its likely cause
        for engine in (use.engine for use in EngineUse.all_of(record) if use.engine.kind == "docker"):
            events = map(json.loads, engine.call(*question, timeout=5).out.splitlines())
            found += [(event["Action"], event["Actor"]) for event in events]
    return found
