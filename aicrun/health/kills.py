"""Containers that the kernel has killed for want of memory. Their exit code is a bare 137, as after any SIGKILL."""

import json
import re
import time
from typing import Any

from aicrun import trace
from aicrun.containers import labels
from aicrun.containers.context import EngineUse
from aicrun.errors import AicrunError
from aicrun.probe import Probe
from aicrun.records.record import Record
from aicrun.records.verdict import Finding

_ADVICE = 'Raise its --memory, or with limits = "job", the job\'s --mem.'


def count() -> int:
    """How many processes of this host the kernel has killed for that so far."""
    found = re.search(r"(?m)^oom_kill ([0-9]+)", Probe().read_or("/proc/vmstat"))
    return int(found[1]) if found else 0


def for_want_of_memory(record: Record, count_before: int) -> list[Finding]:
    """Docker can miss such a kill. Then it shows as a SIGKILL that Docker has not sent, while the count has grown."""
    events = _events(record)
    sent = {actor["ID"] for action, actor in events if action == "kill"}
    unexplained = [a for _, a in events if a["Attributes"].get("exitCode") == "137" and a["ID"] not in sent]
    if killed := [actor for action, actor in events if action == "oom"]:
        evidence = "Docker reports an oom event"
    elif killed := unexplained if count() > count_before else []:
        evidence = "it died of SIGKILL, and the kernel's count of such kills has grown"
    else:
        return []
    summary = (
        f"container {killed[-1]['Attributes'].get('name')} ran out of memory, and the kernel killed a process in it."
    )
    return [Finding("container-oom", "code", summary, evidence, _ADVICE)]


def _events(record: Record) -> list[tuple[str, dict[str, Any]]]:
    """Of this exec's containers, which may be gone. Docker remembers the latest 256 of the node."""
    filters = [f"label={labels.EXEC}={record.header.token}", "event=oom", "event=die", "event=kill"]
    question = ["events", "--since=1", f"--until={time.time():.3f}", "--format={{json .}}"]
    question += [f"--filter={wanted}" for wanted in filters]
    found = []
    with trace.ignoring(AicrunError, OSError, ValueError):
        for engine in (use.engine for use in EngineUse.all_of(record) if use.engine.kind == "docker"):
            events = map(json.loads, engine.call(*question, timeout=5).out.splitlines())
            found += [(event["Action"], event["Actor"]) for event in events]
    return found
