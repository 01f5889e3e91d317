#!/bin/bash
# The script asks the scheduler where it was submitted from, to read a file that lies beside it.
# before: echo "RATE=3" >settings.sh
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

set -e
by_scontrol=$(scontrol show job "$SLURM_JOB_ID" | awk -F= '/Command=/ {print $2}')
by_squeue=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%o)
echo "scontrol says $(dirname "$by_scontrol")"
echo "squeue says $(dirname "$by_squeue")"
. "$(dirname "$by_scontrol")/settings.sh"
echo "the rate is $RATE"
squeue -h -j "$SLURM_JOB_ID" -o %.255o | xargs basename
