#!/bin/sh
# A stand-in for Lightning, by the rule in its source: with this variable, it takes itself for one of srun's workers.
if [ "${SLURM_NTASKS+set}" ]; then echo "leaves its workers to srun"; else echo "starts its own workers"; fi
