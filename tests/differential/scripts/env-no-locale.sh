#!/bin/bash
# The job has no locale variable at all, and one step runs with LC_ALL=C.
# sites: confined unconfined spur
# before: unset LANG LANGUAGE ${!LC_*}
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

word=$'caf\xc3\xa9'
echo "the word has ${#word} characters"
locale charmap
srun bash -c 'locale charmap; note-environment task'
LC_ALL=C srun bash -c 'locale charmap; note-environment c-task'
