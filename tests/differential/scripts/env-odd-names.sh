#!/bin/bash
# Variables with names that no shell can use, and with values that are no plain text, reach a task.
# before: export LINES_OF_TEXT=$'one\ntwo\n' LATIN=$'caf\xe9' EMPTY= QUOTED='"$x" `y` \'; site.setup-env() { echo "set up"; }; export -f site.setup-env
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

site.setup-env
odd=('spark.master=local' 'INPUT_NODE-VERSION=20' 'two words=1' '1st=1' $'na\xefve=\xff\xfe')
env "${odd[@]}" note-environment child
env "${odd[@]}" srun note-environment task
