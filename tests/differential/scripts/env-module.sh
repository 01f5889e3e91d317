#!/bin/bash
# The exported function `module` is used in the script, in a task and in a job that the script submits.
# sites: confined unconfined spur
# before: module() { export LOADEDMODULES=${LOADEDMODULES:+$LOADEDMODULES:}$2; echo "loaded $LOADEDMODULES"; }; export -f module
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

set -e
module load rocm
srun bash -c 'module load python; note-environment task'
printf '#!/bin/bash\nmodule load tools\nnote-environment child\n' >child.sh
sbatch --nodelist=node1 --output=child.log child.sh
