#!/bin/bash
# The submitter exports strict shell options, which hold in the script and in every bash below it.
# sites: confined unconfined spur
# before: set -o nounset -o pipefail -o noclobber; export SHELLOPTS
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

echo "script: $SHELLOPTS"
set -o errexit
bash -c 'echo "child: $SHELLOPTS"'
srun bash -c 'echo "task: $SHELLOPTS"; gpus task'
