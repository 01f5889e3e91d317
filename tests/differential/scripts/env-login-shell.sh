#!/bin/bash -l
# The script is a login shell that reads the user's profile, and so is its task.
# before: export HOME=$PWD; echo "PATH=$PATH:\$PATH; export PROFILES=\$((PROFILES + 1))" >.bash_profile
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

echo "the script has read $PROFILES profile"
gpus script
srun bash -lc 'note-environment task; gpus "task after $PROFILES profiles"'
