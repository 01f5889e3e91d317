"""On Slurm, a job's script runs on its first node only. This starts it on all, as SPUR does by itself."""

import os
import re
import signal
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from aicrun import programs, trace
from aicrun.errors import AicrunError, Refusal
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs.rendezvous import Rendezvous
from aicrun.runs.teardown import EXEC_KILLED
from aicrun.runs.watch import ENDING
from aicrun.schedulers import detect, hostlist
from aicrun.schedulers.base import RUN_CANCELLED
from aicrun.schedulers.slurm import gres
from aicrun.schedulers.slurm.scheduler import Slurm
from aicrun.settings import Settings

LAUNCHED = "AICRUN_LAUNCHED"  # tells the script that it is a rank now
# They describe the job's tasks, or steer srun. A rank is to have all that the job has on its node.
_SHAPING = (
    r"SLURM_(NTASKS\w*|NPROCS|TASKS_PER_NODE|(CPUS|TRES)_PER_TASK|GPUS(_PER_\w+)?|\w+_BIND\w*|DISTRIBUTION|EXACT"
    r"|LABELIO|STD(IN|OUT|ERR)MODE)|SRUN_\w+"
)
_UNEVEN = ("SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET", "SLURM_NTASKS_PER_GPU")
_OPTIONS = (
    *("--ntasks-per-node=1", "--whole", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=none"),
    *("--kill-on-bad-exit=0", "--wait=0", "--job-name=aicrun"),  # the ranks end each other, with the grace
)
_TASK_ENDED = r"srun: error: (\S+): tasks? \S+: (.*)"


def nodes() -> list[str]:
    """In the order of their ranks."""
    return hostlist.expand(os.environ["SLURM_JOB_NODELIST"])


def launch(root: Record, token: str, settings: Settings, arguments: Sequence[str]) -> int:
    earlier = sum(one.header.parent == token and one.header.rank == "0" for one in root.scripts())
    meeting, script = Rendezvous(root, token, earlier + 1), programs.myself("_job", str(root.path), token, *arguments)
    for number in (*ENDING, RUN_CANCELLED, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # a job ends with this process, and the ranks need their grace
    try:
        steps = _steps(_gpu_counts(settings))
    except AicrunError as error:
        _declare(meeting, "", Verdict.of_error(error))
        return error.exit_code
    with ThreadPoolExecutor(len(steps)) as pool:
        return max(pool.map(lambda options: _srun(options, script, meeting), steps))


def _steps(counts: dict[str, int]) -> list[list[str]]:
    """The options of each srun. Left to itself, one would share the job's total out anew, and leave GPUs idle."""
    first, *others = counts.values()
    if all(count == first for count in others):
        return [[f"--nodes={len(counts)}", f"--ntasks={len(counts)}", *([f"--gpus-per-node={first}"] if first else [])]]
    return [
        ["--nodes=1", "--ntasks=1", f"--nodelist={node}", f"--gpus={count}" if count else "--gres=none"]
        for node, count in counts.items()
    ]


def _gpu_counts(settings: Settings) -> dict[str, int]:
    counts: dict[str, int] = {}
    scheduler = detect.named(settings.scheduler, settings)
    assert isinstance(scheduler, Slurm)
    for status in scheduler.details(os.environ["SLURM_JOB_ID"]):
        for hosts, items in status.layout:
            counts |= dict.fromkeys(hostlist.expand(hosts), len(gres.held(items)))
    if not any(counts.values()) and any(os.environ.get(name, "0") != "0" for name in _UNEVEN):
        raise Refusal("the controller does not say how many GPUs each node has. Ask for them with --gpus-per-node.")
    here = int(os.environ.get("SLURM_GPUS_ON_NODE") or 0) if not counts else 0  # a site may hide the layout
    return {node: counts.get(node, here) for node in nodes()}


def _srun(place: Sequence[str], script: Sequence[str], meeting: Rendezvous) -> int:
    env = {name: value for name, value in os.environ.items() if not re.fullmatch(_SHAPING, name)} | {LAUNCHED: "1"}
    said, argv = [], [programs.find("srun") or "srun", *place, *_OPTIONS, *script]
    with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, text=True, errors="replace") as srun:
        for line in srun.stderr or ():
            said.append(line.strip())
            if (ended := re.match(_TASK_ENDED, line)) and ended[1] in nodes():
                _declare(meeting, str(nodes().index(ended[1])), _fate(ended[2].strip())._replace(node=ended[1]))
    if srun.returncode:
        _declare(meeting, "", Verdict.infrastructure("scheduler", "\n".join(["srun has failed.", *said[-5:]])))
    return programs.exit_code(srun.returncode)


def _fate(words: str) -> Verdict:
    if words == "Killed":
        return EXEC_KILLED
    return Verdict.infrastructure("scheduler", f"its exec has ended without a word ({words})")


def _declare(meeting: Rendezvous, rank: str, verdict: Verdict) -> None:
    """In vain if the rank has spoken for itself."""
    with trace.ignoring(OSError):
        meeting.declare(rank, verdict)
