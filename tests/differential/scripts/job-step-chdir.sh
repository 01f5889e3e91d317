#!/bin/bash
# srun finds a plain name in the directory that it is told to work in.
#SBATCH --nodelist=node1

mkdir -p sub
printf '#!/bin/sh\necho here\n' >check
printf '#!/bin/sh\necho below\n' >sub/check
chmod +x check sub/check
srun --chdir=sub check
srun check
