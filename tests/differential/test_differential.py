"""A script that works under plain sbatch does the same under submit, under run, and with exec in front."""

import collections
import os
import re

import pytest

from tests.differential.intended import INTENDED
from tests.differential.outcomes import FIRST_JOB, WAYS, observe
from tests.differential.samples import SAMPLES
from tests.rig.cluster import TOOLS

SLURM = {"distinct": "yes", "pyxis": "yes", "first_job": FIRST_JOB}
# Without a device cgroup, Slurm's own mask is right only for this order and these flags. SPUR's needs ids from 0.
SITES = {
    "confined": SLURM,
    "unconfined": SLURM | {"constrain": "no", "gres_order": "kfd", "gres_flags": "amd_gpu_env"},
}
if spur := os.environ.get("AICRUN_TEST_SPUR"):
    SITES["spur"] = {"distinct": "yes", "first_job": FIRST_JOB, "spur": spur, "topology": "in-order"}
ABOUT_MASKS = ("bind-", "mask-", "mpi-")
QUICK = {
    "bind-gpus-per-task.sh",
    "container-pyxis-step.sh",
    "container-volume.sh",
    "env-process-state.sh",
    "exit-failing-step.sh",
    "job-array.sh",
    "mask-split-cuda.sh",
    "signal-usr1-batch.sh",
}
assert {sample.name for sample in SAMPLES} >= QUICK


def marks_for(site, sample):
    """`make test` runs the `QUICK` scripts, on one of Slurm's sites. Masks matter most where nothing confines a job."""
    other = "confined" if sample.name.startswith(ABOUT_MASKS) else "unconfined"
    is_variant = site == other and {"confined", "unconfined"} <= set(sample.sites.split())
    is_thorough = is_variant or sample.name not in QUICK
    return [pytest.mark.cluster(**SITES[site]), *([pytest.mark.thorough] if is_thorough else [])]


CASES = [
    pytest.param(site, sample, id=f"{site}-{sample.name}", marks=marks_for(site, sample))
    for site in SITES
    for sample in SAMPLES
    if site in sample.sites.split()
]


@pytest.mark.parametrize(("site", "sample"), CASES)
def test_a_script_does_the_same(cluster, site, sample):
    skip_without(cluster, sample.needs.split())
    if site != "spur":
        cluster.neighbour(3)
        cluster.neighbour(1, node="node2")
    outcomes = {way: observe(cluster, sample, way) for way in WAYS if way in f"plain {sample.ways}"}
    plain = outcomes.pop("plain")
    assert "{} {}".format(*plain.end) == sample.ends, logs(plain)
    assert not foreign(cluster, site, plain), logs(plain)

    problems, met = collections.defaultdict(list), set()
    for way, ours in outcomes.items():
        for fact in sorted(plain.facts | ours.facts):
            values = plain.facts.get(fact), ours.facts.get(fact)
            if values[0] != values[1]:
                reasons = {
                    name
                    for name, intended in INTENDED.items()
                    if intended.covers(site, sample.name, way, fact, *values)
                }
                met |= reasons
                if not reasons:
                    problems[way].append(f"{fact}: {values[0]!r} has become {values[1]!r}")
        if way != "exec" and ours.code != verdict_of(plain):
            problems[way].append(f"exit {ours.code}: {ours.said}")
        # One that still has a job's id in it is about the job of another way, which came from the same folder.
        warnings = re.findall(r"aicrun: warning: (?!job \d).*", ours.said + logs(ours))
        problems[way] += [line for line in warnings if not (sample.warns and re.search(sample.warns, line))]
    report = "\n".join(f"{way}: {line}" for way, lines in problems.items() for line in lines[:10])
    assert not report, report
    cluster.assert_nothing_left()
    assert {name for name, intended in INTENDED.items() if intended.is_due(site, sample.name)} <= met


def skip_without(cluster, needs):
    places = {"hip": cluster.dir / "hip", **{name: f"{TOOLS}-{name}" for name in ("mpich", "openmpi")}}
    places["compose"] = TOOLS / "bin/docker-compose"
    for name in needs:
        if not os.path.exists(places[name]):
            pytest.skip(f"{name} is not installed")


def logs(outcome):
    return "".join(f"{name}:\n{value}" for name, value in outcome.facts.items() if name.startswith("file "))


def foreign(cluster, site, outcome):
    """The neighbours' GPUs among those that were seen. A script that reaches one does not work under plain sbatch."""
    theirs = {"node1": cluster.gpus(0, 3), "node2": cluster.gpus(0, 1)} if site != "spur" else {}
    lines = re.findall(r"on (node\d): (.*)", logs(outcome))
    return [gpu for node, line in lines for gpu in theirs.get(node, ()) if gpu in line]


def verdict_of(plain):
    state, code = plain.end
    return {"CANCELLED": 143, "TIMEOUT": 124}.get(state, code)
