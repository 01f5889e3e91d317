"""Secrets stay out of what is kept, and a colleague's checkout names no program."""

import pytest

SECRET = "hunter2hunter2"


def holders(cluster):
    """The command's own output is the user's to keep clean."""
    found = cluster.run(f"grep -rl {SECRET} state").stdout.split()
    return [path for path in found if not path.endswith("/log")]


@pytest.mark.parametrize(
    "line",
    [
        "VALUE={} aicrun submit --gpus 1 --env VALUE -- ./test.sh",
        "VALUE={} aicrun run --env VALUE -- sbatch --gpus 1 test.sh",
        "HF_TOKEN={} sbatch --wait --gpus 1 --wrap 'aicrun exec -- ./test.sh'",
        "aicrun submit --gpus 1 -- env HF_TOKEN={} ./test.sh",
        "aicrun run -- sbatch --gpus 1 --wrap 'export HF_TOKEN={}; ./test.sh'",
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
        "aicrun run -- sbatch job.sh",
        f"aicrun submit --export=ALL,word={SECRET} -- true",
        f"aicrun run -- sbatch --export=ALL,word={SECRET} --wrap true",
        f"VALUE={SECRET} aicrun submit --env VALUE -- true {SECRET}",
        f"AICRUN_NOTIFY_COMMAND='curl {SECRET}' aicrun submit -- srun true",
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


@pytest.mark.parametrize(
    "setting", ['remote_command = "touch {}/ran;"', 'remote_python = "touch {}/ran;"', 'ssh_config = "{}/config"']
)
def test_a_colleagues_settings_name_no_program(cluster, setting):
    cluster.write("config", f"ProxyCommand touch {cluster.cwd}/ran", mode=0o644)
    cluster.write("aicrun.toml", f'host = "head"\n{setting.format(cluster.cwd)}', mode=0o644)
    done = cluster.run("aicrun status", "other")
    assert done.returncode == 0 and "is not yours" in done.stderr and not cluster.path("ran").exists()
    cluster.run("AICRUN_CONFIG=aicrun.toml aicrun status", "other")
    assert cluster.path("ran").exists()


def test_a_colleagues_settings_set_no_hook_and_no_state_directory_but_the_rest(cluster):
    cluster.write(
        "aicrun.toml", f'notify_command = "true"\nstate_dir = "{cluster.cwd}/theirs"\ntimeout = 1', mode=0o644
    )
    done = cluster.run("aicrun exec --scheduler local -- sleep 300", "other")
    assert done.returncode == 124 and "may not set notify_command, state_dir" in done.stderr
    assert not cluster.path("theirs").exists()
