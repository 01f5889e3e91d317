#!/bin/bash
# install.sh [DIR]: install aicrun from this checkout, and the runner's job-completed hook, in DIR/bin.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
target=$(readlink -m "${1:-$HOME/.local/share/aicrun}")

"${PYTHON:-python3}" -m venv "$target/venv"
"$target/venv/bin/pip" install --quiet "$here/../.."
mkdir -p "$target/bin"
ln -sf ../venv/bin/aicrun "$target/bin/aicrun"
install -m 755 "$here/job-completed.sh" "$target/bin/"

cat <<TEXT
Installed $("$target/bin/aicrun" --version). On a GitHub runner, add $target/bin to its .path file, and this to its .env file:
ACTIONS_RUNNER_HOOK_JOB_COMPLETED=$target/bin/job-completed.sh
TEXT
