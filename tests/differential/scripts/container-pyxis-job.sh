#!/bin/sh
# A directive puts the whole script into an image that has only a shell.
# ways: submit run
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1
#SBATCH --container-image=/run/rig/image

command -v python3 || echo "the image has no Python"
echo "image on $(hostname): $(hsa-agents | grep -o 'renderD[0-9]*' | xargs)" | tee result.txt
