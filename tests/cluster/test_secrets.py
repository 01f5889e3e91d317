"""Secrets stay out of what is kept, and a colleague's checkout steers nothing."""

import re

import pytest

from tests.leaks import files_holding
from tests.variants import thorough

SECRET = "hunter2hunter2"


def holders(cluster):
    """The command's own output is the user's to keep clean."""
    return [path for path in files_holding(SECRET, cluster.path("state")) if path.name != "log"]


@pytest.mark.parametrize(
    "line",
    [
        "VALUE={} aicrun submit --gpus 1 --env VALUE -- ./test.sh",
        thorough("VALUE={} aicrun run --env VALUE -- sbatch --gpus 1 test.sh"),
        thorough("HF_TOKEN={} sbatch --wait --gpus 1 --wrap 'aicrun exec -- ./test.sh'"),
        thorough("aicrun submit --gpus 1 -- env HF_TOKEN={} ./test.sh"),
        thorough("aicrun run -- sbatch --gpus 1 --wrap 'export HF_TOKEN={}; ./test.sh'"),
    ],
)
def test_a_secret_in_a_matched_line_is_masked(cluster, line):
    cluster.write("test.sh", '#!/bin/sh\necho "$VALUE$HF_TOKEN: HIP out of memory"; exit 1')
    assert SECRET not in cluster.run(line.format(SECRET)).stderr
    assert "***: HIP out of memory" in cluster.sh("cat state/history/nodes/*/*") and holders(cluster) == []


@pytest.mark.parametrize(
    "line",
    [
        "aicrun submit -- job.sh",
        thorough("aicrun run -- sbatch job.sh"),
        thorough(f"aicrun submit --export=ALL,word={SECRET} -- true"),
        thorough(f"aicrun run -- sbatch --export=ALL,word={SECRET} --wrap true"),
        thorough(f"VALUE={SECRET} aicrun submit --env VALUE -- true {SECRET}"),
        thorough(f"AICRUN_NOTIFY_COMMAND='curl {SECRET}' aicrun submit -- srun true"),
    ],
)
def test_a_closed_record_holds_no_secret(cluster, line):
    cluster.write("job.sh", f"#!/bin/sh\n#SBATCH -t 5\nWORD={SECRET}")
    cluster.sh(line)
    assert holders(cluster) == []


def test_the_script_of_a_job_that_was_left_to_run_goes_with_the_next_cleanup_after_its_end(cluster):
    cluster.write("job.sh", f"#!/bin/sh\nWORD={SECRET}; touch ran")
    cluster.in_job("aicrun exec -- sbatch --hold job.sh")
    cluster.sh(f"aicrun cleanup --orphans; scontrol release {cluster.jobs()[0]}")
    cluster.assert_nothing_left()
    cluster.sh("aicrun cleanup --orphans")
    assert cluster.path("ran").exists() and holders(cluster) == []


def test_a_colleagues_settings_are_not_obeyed_until_they_are_trusted(cluster):
    cluster.write("aicrun.toml", 'scheduler = "local"', mode=0o644)
    line = "aicrun submit -- sh -c 'echo job ${SLURM_JOB_ID:-none}'"
    done = cluster.run(line, "other")
    assert re.fullmatch(r"job \d+\n", done.stdout) and done.stderr.count("is not yours") == 1, done.stderr
    trust = re.search("To trust it: (.*)", done.stderr)[1]
    assert cluster.sh(f"{trust}; {line}", "other") == "job none\n"


def test_the_sites_state_directory_is_each_users_own_also_in_a_job_that_exports_nothing(cluster):
    cluster.sh("mkdir -m 1777 scratch")
    cluster.change("/etc/aicrun.toml", f'state_dir = "{cluster.cwd}/scratch/$USER"')
    inner = f"{cluster.sh('command -v aicrun').strip()} exec -- printenv AICRUN_STATE_DIR"
    for user, how in ("ci", f"srun --export=NONE {inner}"), ("other", f"aicrun submit --export=NONE -- {inner}"):
        assert cluster.sh(f"unset AICRUN_STATE_DIR; {how}", user) == f"{cluster.cwd}/scratch/{user}\n"


def test_a_workflow_command_gets_no_label_and_a_quoted_one_is_masked_or_disarmed(cluster):
    lines = [f"::add-mask::{SECRET}", "##[error]loud", f"{SECRET}: HIP out of memory"]
    cluster.write("lines", "\n".join([*lines, ""]))
    cluster.write("job.sh", "#!/bin/sh\ncat lines; exit 1")
    done = cluster.run("aicrun submit -N2 --per-node -- ./job.sh")
    assert f"::add-mask::{SECRET}" in done.stdout.splitlines() and ": ::add-mask" not in done.stdout
    assert "***: HIP out of memory" in done.stderr and SECRET not in done.stderr
    done = cluster.run("aicrun run -- sbatch job.sh")
    assert "| ::add-mask::***\n  | ## [error]loud\n" in done.stderr and SECRET not in done.stdout + done.stderr
    assert SECRET not in cluster.sh("aicrun status --json; cat state/history/nodes/*/*")
