#!/bin/bash
# The script fails with a code of its own, after its exit trap has run.
# sites: confined unconfined spur
# ends: FAILED 3
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

trap 'echo "leaving with $?"' EXIT
echo "the input is missing" >&2
exit 3
