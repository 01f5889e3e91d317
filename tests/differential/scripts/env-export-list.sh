#!/bin/bash
# The job takes only the variables that it names.
# sites: confined unconfined spur
# before: export WANTED=1 UNWANTED=1
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1
#SBATCH --export=PATH,WANTED

echo "WANTED is ${WANTED-unset}, and UNWANTED is ${UNWANTED-unset}"
srun sh -c 'note-environment task; gpus task'
