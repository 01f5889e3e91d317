#!/bin/bash
# On its way out the script signals its whole process group to stop a server, and spares itself.
# sites: confined unconfined spur
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

trap 'trap "" TERM; kill 0; wait; echo "all have stopped"' EXIT
python3 - <<'EOF' &
import pathlib
import signal

signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
pathlib.Path("ready").touch()
signal.sigwait({signal.SIGTERM})
print("the server stops")
EOF
await ready
echo "the client is done"
