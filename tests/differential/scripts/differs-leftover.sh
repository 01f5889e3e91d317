#!/bin/bash
# It leaves a process behind that would tell of a TERM.
#SBATCH --nodelist=node1

(trap 'touch ended.txt; exit' TERM; touch ready; sleep 300 & wait) >/dev/null 2>&1 &
await ready
