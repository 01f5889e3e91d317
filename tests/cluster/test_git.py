"""Git in a container that has only the worktree. tests/local/test_git_answers.py has the table of questions."""

import os
import shlex

import pytest

from tests.leaks import files_holding
from tests.rig import act
from tests.rig.runner import Runner

URL = f"http://127.0.0.1:{act.PORT}/team/app"
TOOLS = [folder for folder in ("/usr", "/lib", "/lib64") if os.path.exists(folder)]  # git for an image that lacks it
ASK = """PATH=/usr/bin:/bin; git describe --abbrev=0 --dirty; git branch --show-current; git status --short
git diff --name-only origin/main...HEAD; git fetch -q; cd "$(git rev-parse --show-toplevel)"
if [ -d tests ]; then tail -1 tests/weights.bin; git submodule -q update --remote; cat third_party/kernels/gemm.hip; fi"""
OF_PART = "v1.2.0\nfeature\nsrc/model.py\n"
OF_WHOLE = f"{OF_PART}50000\ngemm 2\n"


@pytest.fixture
def runner(cluster):
    act.start_github(cluster)
    return Runner(cluster, "openssh")


@pytest.mark.also_on_nfs
def test_git_answers_and_fetches_in_a_container_and_the_token_goes_with_the_run(cluster, runner):
    mounts = " ".join(f"-v {folder}:{folder}:ro" for folder in TOOLS)
    cluster.write("ask", ASK)
    run = f"docker run --rm -i --user $(id -u) --network host {mounts} -v $PWD:/w -w /w rig/busybox sh -e"
    cluster.write("job", f"#!/bin/sh\n{run} <{cluster.cwd}/ask")
    submit = f"AICRUN_REPO_TOKEN={act.TOKEN} aicrun submit --host head"
    assert runner.sh(f"{submit} --repo {URL} --ref feature -- {cluster.cwd}/job") == OF_WHOLE
    assert list(cluster.path(f"{cluster.state}/kept").glob("*/app/.git"))
    assert files_holding(act.TOKEN, cluster.path(cluster.state)) == []


@pytest.mark.thorough
def test_git_answers_to_root_in_an_image_about_a_subfolder_that_was_sent(cluster, runner):
    runner.sh(
        f"git clone -qb feature {URL.replace('//', f'//ci:{act.TOKEN}@')} app; echo {shlex.quote(ASK)} >app/src/ask"
    )
    image = f"--in-image rig/busybox --as-root --engine-option=--network=host {' '.join(f'--mount {one}:ro' for one in TOOLS)}"
    said = runner.sh(f"aicrun submit --host head --send app/src {image} -- sh -e ask")
    assert said == OF_PART.replace("src/model.py", "?? ask\nsrc/model.py")
