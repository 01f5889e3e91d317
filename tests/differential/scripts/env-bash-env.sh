#!/bin/bash
# The user's own BASH_ENV defines a function, and counts how many shells above have read it.
# sites: confined unconfined spur
# before: echo 'greet() { echo "$1 is at depth $DEPTH"; }; export DEPTH=$((DEPTH + 1))' >startup.sh; export BASH_ENV=$PWD/startup.sh
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

greet script
bash -c 'greet child; note-environment child'
srun bash -c 'greet task; note-environment task'
