#!/bin/bash
# Under set -e, a step that fails ends the script with its code.
# sites: confined unconfined spur
# ends: FAILED 7
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

set -e
srun echo "the first step works"
srun sh -c 'exit 7'
echo "this is not reached"
