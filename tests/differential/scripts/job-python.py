#!/usr/bin/python3 -u
# A Python script, with an option on its first line, reads its arguments and starts a step.
# arguments: --epochs 2 'a b'
# fmt: off
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

import subprocess
import sys

print(sys.argv[1:], __name__, "unbuffered" if sys.stdout.write_through else "buffered")
subprocess.run(["srun", "sh", "-c", "note-environment task; gpus task"], check=True)
