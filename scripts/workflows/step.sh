#!/bin/bash
# step.sh main|post: the action's two steps. Inputs arrive as variables, so none is ever read as shell code.
set -euo pipefail

if [[ $1 == post ]]; then
    # The main step notes its aicrun before it starts anything. Later steps may have changed PATH.
    [[ ${STATE_aicrun:-} ]] || exit 0
    "$STATE_aicrun" cleanup --ci-job || echo "::warning title=aicrun::not everything could be cleaned up"
    exit 0
fi

if ! command -v aicrun >/dev/null; then
    PATH=$RUNNER_TEMP/aicrun/bin:$PATH # an earlier step of this job may have installed it
    command -v aicrun >/dev/null || "$(dirname "$0")/../runners/install.sh" "$RUNNER_TEMP/aicrun" >&2
fi
echo "aicrun=$(command -v aicrun)" >>"$GITHUB_STATE"

[[ ${INPUT_MODE:=submit} =~ ^(submit|run)$ ]] || { echo "::error title=aicrun::mode must be submit or run"; exit 125; }
[[ ${INPUT_RUN:-} ]] || { echo "::error title=aicrun::the input 'run' is empty"; exit 125; }

flags=()
[[ -z ${INPUT_HOST:-} ]] || flags+=("--host=$INPUT_HOST")
[[ -z ${INPUT_GPUS:-} ]] || flags+=("--gpus=$INPUT_GPUS")
[[ -z ${INPUT_STAGE:-} ]] || flags+=("--stage=$INPUT_STAGE")
if [[ ${INPUT_REPO:-} ]]; then
    flags+=("--repo=$INPUT_REPO" "--ref=${INPUT_REF:-}")
    if [[ ${INPUT_TOKEN:-} && $INPUT_REPO == "${GITHUB_SERVER_URL:-https://github.com}"/* ]]; then
        export AICRUN_REPO_TOKEN=$INPUT_TOKEN
    fi
fi
unset INPUT_TOKEN
read -rd '' -a names <<<"${INPUT_ENV:-}" || true
flags+=("${names[@]/#/--env=}")
while read -r pattern; do [[ -z $pattern ]] || flags+=("--collect=$pattern"); done <<<"${INPUT_COLLECT:-}"
mapfile -d '' -t options < <(xargs -r printf '%s\0' <<<"${INPUT_OPTIONS:-}")
wait $! # a quote that is never closed must not cut the options short

exec aicrun "$INPUT_MODE" "${flags[@]}" "${options[@]}" -- bash -eo pipefail -c "$INPUT_RUN"
