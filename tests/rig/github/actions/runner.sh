#!/bin/bash
# The first and last step of every job. act gives all jobs one name, and deletes each workspace without a trace.
# In the copy that stays, what git says about a repository takes the place of its files.
set -euo pipefail
job=$GITHUB_JOB${INPUT_MATRIX//[^[:alnum:]]/}

main() {
    echo "$job $GITHUB_WORKSPACE $RUNNER_TEMP" >>"$HOME/folders"
    echo "RUNNER_NAME=runner-$job" >>"$GITHUB_ENV"
}

post() {
    local git
    cp -a "$RUNNER_TEMP" "$HOME/temps/$job"
    cp -a "$GITHUB_WORKSPACE" "$HOME/workspaces/$job"
    cd "$HOME/workspaces/$job"
    find . -name .git -type d -prune | while read -r git; do
        (cd "$git/.."; git status -sb; git for-each-ref; git config -l | sort; git fsck) >"$git/answers" 2>&1 || true
        mv "$git/answers" "$git.answers"; rm -rf "$git"
    done
}

"$1"
