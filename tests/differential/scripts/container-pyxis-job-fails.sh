#!/bin/sh
# A directive puts the whole script into an image, where it fails with a code of its own.
# ways: submit run
# ends: FAILED 3
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1
#SBATCH --container-image=/run/rig/image

echo "the image lacks a library" >&2
exit 3
