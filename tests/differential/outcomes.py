"""Running a script in one of four ways, and taking down all that can be seen of it afterwards."""

import os
import re
import shutil
from typing import NamedTuple

from aicrun import programs
from tests.differential.samples import HELPERS
from tests.rig.cluster import TOOLS

FIRST_JOB = 700_001  # so that an id is never mistaken for another number
WAYS = {
    "plain": "sbatch",
    "submit": "aicrun submit --",
    "run": "aicrun run -- sbatch",
    "exec": "sbatch",  # of a script that has put `aicrun exec --` in front of this one
}
# These differ between two plain runs as well, or name the last command. So only their presence is compared.
_FLEETING_VARIABLES = r"_|SLURM_(TASK_PID|JOB_(START|END)_TIME|JOB_SLUID|\w+_PORTS?)|(SLURM|SPUR)_\w*TIME|RIG_\w+"
_FLEETING_FIELDS = r"\w*Time|LastSchedEval|Priority|AllocNode:Sid|Scheduler|SLUID|CPU_IDs"


class Outcome(NamedTuple):
    facts: dict[str, str]  # by names such as "variable PATH in script.JOB1.0.0.env"
    code: int  # of aicrun submit or run
    said: str  # on the submitter's stdout and stderr

    @property
    def end(self):
        """The first job's state, and the code that a shell would report."""
        code, signal = map(int, self.facts["field ExitCode of JOB1"].split(":"))
        return self.facts["field JobState of JOB1"], 128 + signal if signal else code


def observe(cluster, sample, way):
    """Each way gets the same folder, emptied, and the same GPUs."""
    _prepare(cluster, sample, way)
    earlier = _job_ids(cluster)
    done = cluster.run(
        f"export PATH=$PWD/bin:$PATH MPICH={TOOLS}-mpich OPENMPI={TOOLS}-openmpi; cd work\n"
        f"{sample.before}\n"
        f"{WAYS[way]} $PWD/{sample.name} {sample.arguments}; code=$?\n"
        'while [ -n "$(squeue -h -u ci)" ]; do sleep 0.1; done; exit $code',
        errors="replace",
    )
    ids = sorted(_job_ids(cluster) - earlier)
    assert ids, done.stdout + done.stderr

    def general(text):
        for number, job_id in enumerate(ids, 1):
            text = text.replace(job_id, f"JOB{number}")
        return text

    facts = _files(cluster.path("work"), sample) | _jobs(cluster, ids)
    facts = {general(name): general(value) for name, value in facts.items()}
    return Outcome(facts, done.returncode, general(done.stdout + done.stderr))


def _prepare(cluster, sample, way):
    shutil.rmtree(cluster.path("work"), ignore_errors=True)
    for helper in HELPERS:
        cluster.write(f"bin/{helper.name}", helper.read_text())
    text = sample.observed(f"{cluster.cwd}/bin")
    if way == "exec":  # with no shell in between, whose doings would count against aicrun
        start = ["/run/rig/bin/aicrun", "exec", "--", cluster.write(f"body/{sample.name}", text)]
        text = programs.launcher_script(start, comments=sample.head.splitlines()[1:]).decode()
    cluster.write(f"work/{sample.name}", text, mode=0o644)


def _job_ids(cluster):
    return set(cluster.sh("squeue -h -t all -u ci -o %A").split())


def _files(folder, sample):
    facts = {}
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        if path.suffix == ".env":
            entries = (entry.partition("=") for entry in os.fsdecode(path.read_bytes()).split("\0") if entry)
            facts |= {
                f"variable {key} in {name}": _steady(key, value, _FLEETING_VARIABLES) for key, _, value in entries
            }
        elif name != sample.name:
            content = os.fsdecode(path.read_bytes()) if path.is_file() else "(no plain file)"
            content = re.sub(r"(?m)^/\S+(?=: (line )?\d+: )", "SCRIPT", content)  # as a shell's complaint begins
            facts[f"file {name}"] = re.sub(r"\d{4}-\d\d-\d\dT[\d:.]+", "TIME", content)
            facts[f"mode {name}"] = oct(path.lstat().st_mode)
    return facts


def _jobs(cluster, ids):
    facts = {}
    for job_id in ids:
        records = cluster.sh(f"scontrol show job {job_id}").split("\n\n")
        [record] = [record for record in records if record.lstrip().startswith(f"JobId={job_id} ")]
        record = record.replace("TimeLimit=365-00:00:00", "TimeLimit=UNLIMITED")  # as the backfill scheduler writes it
        for key, value in re.findall(r"(?<!\S)([A-Z][\w:/]*)=(.*?)(?= +[A-Z][\w:/]*=| *\n|\Z)", record):
            facts[f"field {key} of {job_id}"] = _steady(key, value, _FLEETING_FIELDS)
    return facts


def _steady(name, value, fleeting):
    return "(set)" if re.fullmatch(fleeting, name) else value
