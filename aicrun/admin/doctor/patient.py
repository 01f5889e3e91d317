"""The command of doctor's trial run. It behaves as a user's script would, reports what it met, and fails on purpose."""

import json
import os
import subprocess
import time
from collections.abc import Iterator

from aicrun import programs, text
from aicrun.admin.doctor import node, site
from aicrun.admin.doctor.report import Check, Examination
from aicrun.containers import context as contexts
from aicrun.containers import helpers
from aicrun.containers.context import Context, EngineUse
from aicrun.containers.engine import Engine
from aicrun.errors import AicrunError
from aicrun.records import files
from aicrun.records.record import Record

EXIT_CODE = 3
CALL, HEARD = "aicrun doctor calling", "doctor-heard"
_PROMPT, _PATIENCE = 5, 40


def serve(where: str) -> int:
    """`where` is `job` if nothing has examined this host yet, and somebody follows the log."""
    above = contexts.inherited()
    if above is None:
        raise AicrunError("doctor's command cannot find the exec that started it.")
    record, context = above
    found = Examination(())
    if where == "job":
        first = (_log_delay(record.root), *site.mount_options(context.settings))
        found = node.examine(context.settings)
        found = found._replace(checks=(*first, *found.checks))
    found = found._replace(checks=(*found.checks, *_container(record, context)))
    print(json.dumps(files.encode(found)))
    return EXIT_CODE


def _log_delay(root: Record) -> Check:
    """There and back, so that one clock is enough."""
    began = time.monotonic()
    print(CALL, flush=True)
    while not (heard := root.marked(HEARD)) and time.monotonic() - began < _PATIENCE:
        time.sleep(0.05)
    delay = time.monotonic() - began
    detail = f"a line took {'at most' if heard else 'more than'} {text.duration(delay)} to reach its reader"
    if delay < _PROMPT:
        return Check("log delay", "ok", detail)
    return Check("log delay", "warning", detail, "Set AICRUN_STATE_DIR to a file system that shows changes sooner.")


def _container(record: Record, context: Context) -> Iterator[Check]:
    """Started by name, so that PATH decides whether a shim sees it."""
    engine = next(iter(Engine.installed()), None)
    if engine is None:
        return
    try:
        helpers.make_image(engine)
        options = helpers.run_options(engine)
    except AicrunError as error:
        yield Check("container", "warning", f"the test container could not run: {error}")
        return
    # NVIDIA's toolkit would have to write its libraries into the container, which is read-only.
    owned = {gpu.device for gpu in context.allocation.gpus if gpu.device.startswith("/dev/dri/")}
    options = ["--device=/dev/dri", *options] if owned else options
    script = f"echo /dev/dri/renderD*; exit {EXIT_CODE}"
    line = [os.path.basename(engine.argv[0]), "run", *options, "/bin/sh", "-c", script]
    done = subprocess.run(line, capture_output=True)
    reply = programs.Reply(done.returncode, os.fsdecode(done.stdout), os.fsdecode(done.stderr))
    seen = {word for word in reply.out.split() if "*" not in word}
    names = " ".join(sorted(map(os.path.basename, seen))) or "no GPU"
    if not record.read_all("engines", EngineUse):
        detail = f"a script's `{engine.kind} run` was not fenced by the shims: {reply.complaint}"
        yield Check("container", "failed", detail, "The state directory must keep its files, and let them run.")
    elif reply.code != EXIT_CODE:
        yield Check("container", "warning", f"the test container could not run: {reply.complaint}")
    elif seen != owned:
        yield Check("container", "failed", f"it saw {names}, which is not what was allocated", "Please report this.")
    else:
        yield Check("container", "ok", f"a script's `{engine.kind} run` went through the shims, and saw {names}")
