"""A job stays ours on a site that hides its partition, rewrites its comment, or forgets it."""

import json
import re
import time

import pytest

from aicrun.runs.submissions import CLOCK_SKEW
from tests.variants import thorough
from tests.waiting import until

pytestmark = pytest.mark.cluster(
    slurm_extra="PartitionName=ci Nodes=node[1-2] Hidden=YES\\nPrivateData=jobs,usage,users"
)
GATED = "sh -c 'echo started; until [ -e go ]; do sleep 0.05; done'"
LOSE_REPLY = '$real "$@" >/dev/null; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1'
FORGET = "[ -e forgotten ] && { echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1; }"
# The test cluster has no slurmdbd. This gives what one would by default: no comment.
SACCT = "squeue -h -t all -j $3 -o '%A|%u|%T|%N|%V|0:0|%j||sbatch %o'"


@pytest.fixture
def rewriting_site(cluster):
    cluster.afterwards("scontrol reconfigure")
    cluster.change(
        "/etc/slurm/job_submit.lua",
        'function slurm_job_submit(job) job.comment = "billed"; return 0 end\nfunction slurm_job_modify() return 0 end',
    )
    cluster.change("/etc/slurm/slurm.conf", cluster.sh("cat /etc/slurm/slurm.conf") + "JobSubmitPlugins=lua")
    cluster.sh("scontrol reconfigure", "root")
    until(lambda: "billed" in cluster.run("srun --comment=mine sh -c 'scontrol show job $SLURM_JOB_ID'").stdout)


@pytest.fixture(params=["hidden", thorough("rewritten")])
def where(request):
    if request.param == "rewritten":
        request.getfixturevalue("rewriting_site")
    return "-p ci" if request.param == "hidden" else ""


@pytest.mark.parametrize("quiet", ["", thorough("-Q")])
def test_an_allocation_that_the_script_leaves_is_cancelled(cluster, where, quiet):
    done = cluster.run(f"aicrun run -- salloc {where} {quiet} --no-shell")
    assert done.returncode == 0 and ("Granted job allocation" in done.stderr) == (not quiet)
    assert cluster.jobs() == []


@pytest.mark.parametrize("start", [thorough("srun"), "salloc"])
@pytest.mark.parametrize("code", [0, thorough(3)])
def test_a_job_in_the_background_gives_its_verdict(cluster, where, start, code):
    cluster.write("ci.sh", f"#!/bin/sh\n{start} {where} sh -c 'sleep 1; exit {code}' &")
    done = cluster.run("aicrun run -- ./ci.sh")
    assert done.returncode == code, done.stderr


@pytest.mark.parametrize(
    "line", ["submit {} -- true", thorough("submit {} -a 1-2 -- true"), thorough("run -- sbatch {} --wrap true")]
)
def test_a_batch_job_passes_even_if_its_id_was_never_told(cluster, where, line):
    cluster.sh(f"aicrun {line.format(where)}")
    if line.startswith("submit"):
        cluster.sh(f"{cluster.wrap('sbatch', LOSE_REPLY)} aicrun {line.format(where)}")


@pytest.mark.parametrize("line", ["submit -- true", thorough("run -- sbatch --wrap true")])
@pytest.mark.parametrize(
    "wrapper",
    ['echo {}; sleep 2; $real "$@"; exit', thorough('$real "$@"; echo {}; exit')],
    ids=["well before", "after"],
)
def test_another_job_that_a_sites_wrapper_mentions_is_not_taken_for_ours(cluster, line, wrapper):
    other = cluster.sbatch("sleep 300", "--hold")
    cluster.sh(f"{cluster.wrap('sbatch', wrapper.format(other.id))} timeout 30 aicrun {line}")
    assert other.state == "PENDING"


def test_an_older_allocation_that_a_sites_wrapper_runs_srun_in_is_not_taken_for_ours(cluster):
    standing = re.search(r"allocation (\d+)", cluster.run("salloc --no-shell").stderr)[1]
    submitted = int(cluster.sh(f"SLURM_TIME_FORMAT=%s squeue -h -j {standing} -o %V"))
    until(lambda: time.time() > submitted + CLOCK_SKEW)
    site = cluster.wrap("srun", f'set -- --jobid={standing} "$@"')
    assert cluster.sh(f"{site} aicrun run -- srun printenv SLURM_JOB_ID") == f"{standing}\n"
    assert cluster.jobs() == [standing]


def test_salloc_runs_a_script_that_names_no_interpreter(cluster):
    cluster.write("plain.sh", "echo hello\n")
    assert cluster.sh("aicrun run -- salloc ./plain.sh") == "hello\n"


def test_a_script_can_withdraw_a_waiting_salloc_by_a_signal(cluster):
    waiting = "squeue -h -t pending | grep -q ."
    script = f"salloc --no-shell --hold & until {waiting}; do sleep 0.05; done; kill $!; wait; ! {waiting}"
    cluster.sh(f"aicrun run -- bash -c '{script}'")


@pytest.mark.parametrize("where", ["hidden", "rewritten"], indirect=True)
def test_a_waiting_orphan_is_found_and_ended(cluster, where):
    cluster.sh(f"aicrun submit {where} --detach --hold -- true")
    cluster.kill("KILL", *cluster.processes("_session"))
    cluster.sh("aicrun cleanup --orphans")
    assert cluster.jobs() == []


def test_array_tasks_may_change_their_comment_and_name(cluster):
    task = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    cluster.sh(f"aicrun submit -a 1-3 -- sh -c 'scontrol update job={task} comment=mine name=mine'")


def test_a_requeued_job_is_known_by_its_script(cluster, rewriting_site):
    run = cluster.spawn("exec aicrun submit --requeue -- sh -c 'echo started; [ $SLURM_RESTART_COUNT ] || sleep 300'")
    run.await_output("started\n")
    cluster.sh(f"sleep 1; scontrol requeue {run.job}")  # a submit time has whole seconds
    assert run.wait() == 0


@pytest.mark.parametrize("start", ["submit --detach --hold -- true", "run --detach -- sbatch --hold --wrap true"])
def test_the_submit_time_is_on_file_from_the_start(cluster, start):
    key = cluster.sh(f"aicrun {start}").strip()
    [job] = until(cluster.jobs)
    submitted = cluster.sh(f"SLURM_TIME_FORMAT=%s squeue -h -j {job} -o %V").strip()
    folder = cluster.path(f"{cluster.state}/runs/{key}/jobs")
    until(lambda: submitted in [json.loads(path.read_text())["job"]["submitted"] for path in folder.glob("[!.]*")])


@pytest.mark.parametrize("array", ["", "-a 1-2"])
def test_an_adopted_run_whose_job_was_purged_is_judged_by_accounting(cluster, array):
    cluster.wrap("sacct", f"{SACCT}; exit")
    site = cluster.wrap("scontrol", FORGET)
    key = cluster.sh(f"{site} aicrun submit --detach {array} -- {GATED}").strip()
    cluster.kill("KILL", *cluster.processes("_session"))
    cluster.write("go", "")
    until(lambda: not cluster.jobs())
    cluster.write("forgotten", "")
    cluster.sh(f"{site} aicrun logs -f --exit-status {key}")


@pytest.mark.thorough
def test_an_array_that_is_purged_task_by_task_is_judged_by_accounting(cluster):
    cluster.wrap("sacct", f"{SACCT}; exit")
    site = cluster.wrap("scontrol", '[ $1 != show ] || { $real "$@" | awk -v RS= "!/ArrayTaskId=1 /"; exit; }')
    cluster.sh(f"{site} aicrun submit -a 1-2 -- true")


@pytest.mark.parametrize(
    "lag",
    [
        "echo 'sacct: error: Connection refused' >&2; exit 1",
        thorough(f"{SACCT} | sed s/COMPLETED/RUNNING/; exit"),
        thorough("exit 0"),
    ],
    ids=["down", "old row", "no row"],
)
def test_accounting_that_is_behind_is_waited_for(cluster, lag):
    cluster.wrap("sacct", f"[ -e caught-up ] || {{ {lag}; }}; {SACCT}; exit")
    run = cluster.spawn(f"{cluster.wrap('scontrol', FORGET)} exec aicrun submit -- touch forgotten")
    run.await_output("waiting for accounting")
    cluster.write("caught-up", "")
    assert run.wait() == 0


REVOKE = "sed s/JobState=[A-Z]*/JobState=REVOKED/"
SIBLING_DOWN = f"if [ -e done ]; then cat; else {REVOKE} | sed 's/Priority=/FedActiveSiblings=far &/'; fi"


@pytest.mark.parametrize(("sibling", "code"), [thorough("cat", 0), (REVOKE, 75), (SIBLING_DOWN, 0)])
def test_a_revoked_job_has_ended_unless_a_sibling_cluster_has_it(cluster, sibling, code):
    site = cluster.wrap(
        "scontrol",
        f"""
        [ $1 != --sibling ] || {{ $real "${{@:2}}" | {sibling}; exit; }}
        [ $1 != show ] || {{ $real "$@" | {REVOKE}; exit; }}
        """,
    )
    done = cluster.run(f"{site} aicrun submit --begin=now+2 -- touch done")
    assert done.returncode == code, done.stderr
