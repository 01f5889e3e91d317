#!/bin/bash
# The job adds a variable to the submitter's, one step adds another, and one step takes none.
# before: export FROM_SUBMITTER=1
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1
#SBATCH --export=ALL,SEED=7

echo "SEED is $SEED"
srun --export=ALL,FOLD=2 note-environment task
srun --export=NONE "$(command -v note-environment)" bare-task
srun --export=NONE /bin/sh -c "PATH=$PATH gpus 'bare task'"
