#!/bin/bash
# The job reads back its own name and comment, and the names of its steps.
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1
#SBATCH --job-name=train-small
#SBATCH --comment="nightly  run"

scontrol show job "$SLURM_JOB_ID" | grep -oE '(JobName|Comment)=.*'
squeue --noheader --name=train-small --format='%i is %j [%k]'
report='echo "a task of $SLURM_JOB_NAME"; squeue --noheader --steps="$SLURM_JOB_ID.$SLURM_STEP_ID" --format="%i is %j"'
srun sh -c "$report"
srun --job-name=evaluate sh -c "$report"
