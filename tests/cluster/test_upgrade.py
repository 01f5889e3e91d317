"""A run that the released aicrun has started is followed and ended by this one."""

import subprocess

import pytest

from tests.rig.cluster import RELEASED, ROOT, SITE, STUBBORN
from tests.waiting import until

GATED = "echo started; until [ -e $0/go ]; do sleep 0.05; done; echo done; exit 3"


@pytest.fixture
def old(cluster):
    source = subprocess.run(["git", "-C", ROOT, "archive", RELEASED, "aicrun"], capture_output=True, check=True).stdout
    cluster.path("released").mkdir()
    subprocess.run(["tar", "-xC", cluster.path("released")], input=source, check=True)
    paths = [f"{cluster.cwd}/released", SITE]
    start = "from aicrun.runs import keeper; from aicrun.__main__ import main; main()"  # only that release has keeper
    return cluster.write("old", f"#!/usr/bin/python3 -IS\nimport sys; sys.path += {paths}\n{start}")


def start(cluster, line):
    key = cluster.sh(line).strip()
    until(lambda: "started" in cluster.run(f"aicrun logs {key}").stdout + cluster.read("out"))
    return key


@pytest.mark.parametrize("session", ["lives", "is killed"])
@pytest.mark.parametrize("verb", ["submit", "submit -a 1-2", "run"])
def test_it_is_followed_to_its_verdict(cluster, old, verb, session):
    repo, _ = cluster.repository({"file": ""})
    cluster.write("job.sh", f"#!/bin/sh\nsrun sh -c '{GATED}' {cluster.cwd}")
    command = f"sbatch -o {cluster.cwd}/out {cluster.cwd}/job.sh" if verb == "run" else f"{cluster.cwd}/job.sh"
    key = start(cluster, f"{old} {verb} --detach --repo {repo} -- {command}")
    assert cluster.json(f"aicrun status --json {key}")["runs"][0]["state"] == "running"
    if session == "is killed":
        cluster.kill("KILL", *cluster.processes("_session"))
    reader = cluster.spawn(f"exec aicrun logs -f --exit-status {key}")
    reader.await_output("takes over" if session == "is killed" else "runs on")
    cluster.write("go", "")
    assert reader.wait() == 3, reader.stderr
    assert (reader.stdout + cluster.read("out")).count("done\n") == (2 if "-a" in verb else 1)
    cluster.assert_nothing_left()


@pytest.mark.parametrize("how", ["--run with its session", "--run", "--job", "--orphans"])
def test_it_is_ended(cluster, old, how):
    repo, _ = cluster.repository({"file": ""})
    key = start(cluster, f"{old} submit --detach --grace 1 --gpus 1 --repo {repo} -- docker run rig/busybox {STUBBORN}")
    if "session" not in how:
        cluster.kill("KILL", *cluster.processes("_session"))
    flag = how.split()[0]
    cluster.sh(f"aicrun cleanup {flag} { {'--run': key, '--job': cluster.jobs()[0]}.get(flag, '') }")
    cluster.assert_nothing_left()
