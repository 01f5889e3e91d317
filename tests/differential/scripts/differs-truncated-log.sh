#!/bin/bash
# It opens its log anew, which truncates that.
#SBATCH --nodelist=node1

echo first
echo second >/dev/stderr
