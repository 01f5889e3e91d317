#!/bin/bash
# The job takes nothing from the submitter's environment, sets up its own, and lets its steps inherit that.
# sites: confined unconfined spur
# before: export FROM_SUBMITTER=1; echo "export PATH=$PATH:\$PATH" >site.sh
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1
#SBATCH --export=NONE

. ./site.sh
echo "FROM_SUBMITTER is ${FROM_SUBMITTER-unset}"
note-environment later
unset SLURM_EXPORT_ENV
srun sh -c 'note-environment task; gpus task'
