"""Running a workflow with and without aicrun, and taking down all that can be seen of it afterwards."""

import collections
import os
import re
from pathlib import Path
from typing import NamedTuple

from tests.rig import topologies

ALLOC = """\
      - name: alloc
        uses: OWNER/aicrun@main
        with: {mode: alloc, host: head, gpus: 2, options: --grace 1}
"""
DEFAULTS = '    defaults: {run: {shell: "aicrun step {0}"}}\n'
_MARKER = "      # alloc\n"


class Workflow(NamedTuple):
    """A plain workflow. Leading comments such as `# branch: internal` tell how to run it.

    A job that needs GPUs has the comment `# alloc` among its steps.
    """

    name: str
    text: str
    branch: str = "feature"
    ways: str = "alone first"
    fails: str = ""  # the names of the steps that fail on a plain runner, separated by commas

    def edited(self, way):
        """`alone` puts the alloc step at the comment. `first` puts it before all others, and adds `defaults`."""
        if way == "plain":  # its legs would each have a machine
            return self.text.replace("    strategy:\n", "    strategy:\n      max-parallel: 1\n")
        if way == "alone":
            return self.text.replace(_MARKER, ALLOC)
        steps = rf"(?m)^    steps:\n(?=(?:      .*\n|\n)*{_MARKER})"
        return re.sub(steps, lambda found: DEFAULTS + found[0] + ALLOC, self.text)


def load(path):
    text = path.read_text()
    return Workflow(path.stem, text, **dict(re.findall(rf"(?m)^# ({'|'.join(Workflow._fields[2:])}): (.*)", text)))


WORKFLOWS = [load(path) for path in sorted(Path(__file__).with_name("workflows").glob("*.yml"))]


def facts_of(act):
    """Return what a finished run has done, by names such as "result of test/Build" and "file caches/KEY/a"."""
    facts = _steps(act.events)
    for folder in ("workspaces", "artifacts", "caches"):
        facts |= _files(act.home, folder)
    names = _local_names(act)
    pattern = "|".join(map(re.escape, names))
    return {name: re.sub(pattern, lambda found: names[found[0]], value) for name, value in facts.items()}


def _steps(events):
    facts = collections.defaultdict(str)
    for event in events:
        job = event.get("jobID", "") + "-".join(map(str, (event.get("matrix") or {}).values()))
        within = event.get("stepID", [])[1:]  # a composite action
        step = "/".join([job, event.get("step", ""), *within]) + " (post)" * (event.get("stage") == "Post")
        command = event.get("command")
        if "jobResult" in event:
            facts[f"result of {job}"] = event["jobResult"]
        elif event.get("step") == "alloc" and command not in ("warning", "error"):
            continue
        elif "stepResult" in event:
            facts[f"result of {step}"] = event["stepResult"]
        elif command == "set-output":
            facts[f"output {event['name']} of {step}"] = event["arg"]
        elif command == "summary":
            facts[f"summary of {step}"] += event["content"]
        elif event.get("raw_output"):
            facts[f"log of {step}"] += event["msg"]
        elif command and "raw" in event:
            facts[f"commands of {step}"] += event["raw"]
    return dict(facts)


def _files(home, folder):
    facts = {}
    for path in sorted((home / folder).rglob("*")):
        name = path.relative_to(home)
        if path.is_symlink():
            facts[f"link {name}"] = os.readlink(path)
        else:
            facts[f"mode {name}"] = oct(path.stat().st_mode)
        if path.is_file() and not path.is_symlink():
            facts[f"file {name}"] = os.fsdecode(path.read_bytes())
    return facts


def _local_names(act):
    """Return general words for the runner's own folders, and for the list of all the GPUs that it may use."""
    folders = (act.home / "folders").read_text().split()
    names = {folder: "$RUNNER_TEMP" if number % 2 else "$GITHUB_WORKSPACE" for number, folder in enumerate(folders)}
    names[str(Path(folders[0]).parents[2])] = "$HOME"
    gpus = topologies.render_nodes(act.cluster.topology)
    given = [event["arg"] for event in act.events if event.get("step") == "alloc" and event.get("name") == "gpus"]
    lists = [[gpu for gpu in gpus if gpu in job] for job in given] or [gpus]
    return names | {f"gpus=[{' '.join(listed)}]": "gpus=[its own]" for listed in lists}
