#!/bin/bash
# The script calls itself as a worker, with arguments that hold spaces, quotes and nothing.
# arguments: 'two  words' '' --rate=0.1 "it's" '*' -- '$HOME'
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

if [ "$1" = worker ]; then
    printf '<%s>' "$@"
    echo
    exit
fi
echo "the script has $# arguments"
"$0" worker "$@"
srun "$0" worker task "$@"
