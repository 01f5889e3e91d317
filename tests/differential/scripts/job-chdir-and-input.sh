#!/bin/bash
# The job runs in another folder, and reads its standard input from a file there.
# before: mkdir run; printf '%s\n' one two three >run/items.txt
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1
#SBATCH --chdir=run
#SBATCH --input=items.txt

echo "it runs in $PWD and came from $SLURM_SUBMIT_DIR"
read -r first
echo "the script read $first"
srun sh -c 'pwd; sed "s/^/the task read /"'
