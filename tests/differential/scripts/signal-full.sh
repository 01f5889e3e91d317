#!/bin/bash
# USR1 for the whole job reaches the batch shell and its Python child, once each.
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

trap 'echo "the script got USR1" >>script.log' USR1
python3 - <<'EOF'
import os
import signal
import subprocess

signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
subprocess.run(["scancel", "--full", "--signal=USR1", os.environ["SLURM_JOB_ID"]], start_new_session=True, check=True)
print("the child got", signal.Signals(signal.sigwait({signal.SIGUSR1})).name)
print("it came again" if signal.sigtimedwait({signal.SIGUSR1}, 0.5) else "it came once")
EOF
echo "the child ended with $?"
