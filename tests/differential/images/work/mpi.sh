#!/bin/sh
# Have this launcher start ranks that print their numbers. The machine's /usr has an srun, where real images have none.
mkdir -p .bin
for program in sh sort ssh; do ln -sf "$(command -v $program)" .bin/; done
PATH=$PWD/.bin
ranks=$("$@" sh -c 'echo $OMPI_COMM_WORLD_RANK$PMI_RANK') || exit
echo "$ranks" | sort
