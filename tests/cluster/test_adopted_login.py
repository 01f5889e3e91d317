"""An ssh login that pam_slurm_adopt has put into a job. The tests make its cgroup, under the name that Slurm gives it."""

import pytest

from tests.cluster.test_health import Card
from tests.rig.cluster import seen
from tests.variants import thorough

pytestmark = pytest.mark.cluster(constrain="no")


class Login:
    def __init__(self, cluster, named_by):
        self.cluster = cluster
        cluster.neighbour()
        script = "echo started ${SLURM_JOB_SLUID:-sEKNKTV3WPV500}; sleep 300"
        self.job = cluster.sbatch(script, "--gres=gpu:2 -w node1").await_output("started")
        self.sluid = self.job.output.split()[-1]
        name = {"id": f"job_{self.job.id}", "sluid": self.sluid}.get(named_by)
        path = f"system.slice/slurmstepd.scope/{name}/step_extern/user/task_special" if name else "user.slice"
        self.cgroup = f"/sys/fs/cgroup/freezer/{path}"

    def script(self, command, job_id=None):
        variables = f"HOME=/home/ci AICRUN_STATE_DIR={self.cluster.state} SLURM_JOB_ID={job_id or self.job.id}"
        user = f"setpriv --reuid ci --regid ci --init-groups env --default-signal=INT {variables}"
        return f"""
            mkdir -p {self.cgroup}; echo $$ >{self.cgroup}/cgroup.procs
            exec unshare --uts sh -c 'hostname node1; exec "$@"' sh {user} {command}
        """


@pytest.mark.parametrize("named_by", ["id", thorough("sluid"), thorough("nothing")])
def test_ctrl_c_leaves_the_job_running(cluster, named_by):
    login = Login(cluster, named_by)
    shell = cluster.spawn(login.script("aicrun exec -- sh -c 'hsa-agents; echo started; sleep 300'"), "root")
    shell.await_output("started\n")
    shell.signal("INT")
    assert shell.wait() == 130
    assert seen(shell.stdout) == cluster.gpus(3, 2)
    assert login.job.state == "RUNNING"


def test_the_sluid_outweighs_a_variable_that_names_another_job(cluster):
    login = Login(cluster, "sluid")
    second = cluster.sbatch("echo started; sleep 300", "--gres=gpu:1 -w node1").await_output("started")
    knows_sluids = cluster.run(f"scontrol show job {login.sluid}").returncode == 0
    output = cluster.sh(login.script("aicrun exec -- hsa-agents", second.id), "root")
    assert seen(output) == (cluster.gpus(3, 2) if knows_sluids else cluster.gpus(5, 1))


def test_a_process_of_the_same_job_is_no_neighbour_whatever_its_variables(cluster):
    login = Login(cluster, "sluid")
    opening = f"os.open('/dev/dri/{cluster.gpus(3, 1)[0]}', os.O_PATH)"  # a stand-in has no driver to open
    cluster.write("hold.py", f"import os, time; {opening}; print('started', flush=True); time.sleep(300)")
    holder = cluster.spawn(login.script(f"env -i /usr/bin/python3 {cluster.cwd}/hold.py"), "root")
    holder.await_output("started")
    Card(cluster, 3).held_by(holder.pid, 20)
    cluster.sh(login.script("aicrun exec --check fail --gpu-wait 0 -- true"), "root")
