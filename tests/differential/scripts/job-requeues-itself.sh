#!/bin/bash
# The job saves its state, requeues itself once, and resumes some seconds later.
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1
#SBATCH --requeue
#SBATCH --open-mode=append

echo "restart ${SLURM_RESTART_COUNT:-0}"
if [ -e checkpoint ]; then
    gpus resumed
    exit
fi
touch checkpoint
scontrol requeue "$SLURM_JOB_ID"
exec sleep 60
