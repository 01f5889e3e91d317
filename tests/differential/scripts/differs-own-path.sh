#!/bin/bash
# It writes down its own path.
#SBATCH --nodelist=node1

echo "$0" >path.txt
