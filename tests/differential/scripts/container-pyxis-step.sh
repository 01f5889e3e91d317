#!/bin/sh
# An option of srun puts one step into an image that has only a shell.
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

srun --container-image=/run/rig/image --container-mounts="$PWD:$PWD" /bin/sh -c '
    command -v python3 || echo "the image has no Python"
    echo "image on $(hostname): $(hsa-agents | grep -o "renderD[0-9]*" | xargs)"'
