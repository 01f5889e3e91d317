#!/bin/bash
# One launcher per node starts a worker per GPU, and the first node of the job is the master.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR WORLD_SIZE=$((SLURM_NNODES * SLURM_GPUS_ON_NODE))
cat >launcher.py <<'EOF'
import os
import subprocess

per_node = int(os.environ["SLURM_GPUS_ON_NODE"])
workers = []
for local in range(per_node):
    rank = int(os.environ["SLURM_NODEID"]) * per_node + local
    command = 'note-environment "worker$RANK"; gpus "rank $RANK of $WORLD_SIZE under $MASTER_ADDR"'
    workers.append(subprocess.Popen(command, shell=True, env=dict(os.environ, RANK=str(rank), LOCAL_RANK=str(local))))
raise SystemExit(max(worker.wait() for worker in workers))
EOF
srun python3 launcher.py | sort
