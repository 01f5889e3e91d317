#!/bin/bash
# A job without a name has %x in the names of its two logs, and appends to what is there.
# before: echo "an earlier line" >job-unnamed.sh.err
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1
#SBATCH --output=%x-%j.out
#SBATCH --error=%x.err
#SBATCH --open-mode=append

echo "the job is called $SLURM_JOB_NAME"
echo "the script complains" >&2
srun sh -c 'echo "the task reports"; echo "the task complains" >&2'
