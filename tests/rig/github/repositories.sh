#!/bin/bash
# Gives team/app, whose files are there already, a history, and makes the repositories that it refers to.
set -euo pipefail
export GIT_{AUTHOR,COMMITTER}_{NAME=test,EMAIL=test@example.invalid,DATE=2026-01-01T00:00:00Z}

begin() { mkdir -p "$top/$1"; cd "$top/$1"; git init -qb main; }
commit() { git add "${@:2}"; git commit -qm "$1"; }
submodule() { # submodule PATH URL COMMIT
    git config -f .gitmodules "submodule.$1.path" "$1"
    git config -f .gitmodules "submodule.$1.url" "$2"
    git update-index --add --cacheinfo "160000,$3,$1"
    commit "Add $1" .gitmodules
}
top=$PWD/team

begin tools
echo 'echo tools 1' >report.sh; commit 'Add a tool' .
tools=$(git rev-parse HEAD)

begin kernels
echo 'gemm 1' >gemm.hip; commit 'Add a kernel' .
submodule tools ../tools.git "$tools"
kernels=$(git rev-parse HEAD)
echo 'gemm 2' >gemm.hip; commit 'Tune the kernel' gemm.hip

begin app
git lfs install --local >/dev/null
printf '%s\n' build/ '*.log' .venv/ >.gitignore
git lfs track '*.bin' >/dev/null
seq 50000 >tests/weights.bin
commit 'Begin' .
submodule third_party/kernels ../kernels.git "$kernels"
git tag -am 'Release 1.2' v1.2.0
git checkout -qb feature
echo '# tuned' >>src/model.py; commit 'Tune the model' src
git checkout -qb vendored
submodule third_party/tools git@127.0.0.1:team/tools.git "$tools"
git checkout -qb internal feature
submodule third_party/internal ../unreadable.git "$tools"
git checkout -q main
