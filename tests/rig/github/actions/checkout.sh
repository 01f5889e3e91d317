#!/bin/bash
# actions/checkout. v4 keeps the token in .git/config, and v6 in a file of RUNNER_TEMP which that includes.
set -euo pipefail
folder=$GITHUB_WORKSPACE${INPUT_PATH:+/$INPUT_PATH}
repository=${INPUT_REPOSITORY:-$GITHUB_REPOSITORY}
header=(http."$GITHUB_SERVER_URL"/.extraheader "AUTHORIZATION: basic $(printf x-access-token:%s "$INPUT_TOKEN" | base64 -w0)")
credentials=$RUNNER_TEMP/git-credentials-7c1f.config

prepare() {
    mkdir -p "$folder"; cd "$folder"
    if [[ -d .git ]]; then
        git clean -qffdx; git reset -q --hard
    else
        find . -mindepth 1 -delete
        git init -qb master; git remote add origin "$GITHUB_SERVER_URL/$repository"
    fi
    git config gc.auto 0
}

log_in() {
    if [[ $GITHUB_ACTION_REF == v4 ]]; then
        git config "${header[@]}"
    else
        git config -f "$credentials" "${header[@]}"
        git config "includeIf.gitdir:$folder/.git.path" "$credentials"
    fi
}

main() {
    local branch=main source=refs/heads/main depth=()
    [[ $repository != "$GITHUB_REPOSITORY" ]] || branch=$GITHUB_REF_NAME source=$GITHUB_SHA
    prepare; log_in
    if [[ ${INPUT_FETCH_DEPTH:=1} == 0 ]]; then
        git fetch -q origin '+refs/heads/*:refs/remotes/origin/*' '+refs/tags/*:refs/tags/*'
    else
        depth=("--depth=$INPUT_FETCH_DEPTH")
        git fetch -q --no-tags "${depth[@]}" origin "+$source:refs/remotes/origin/$branch"
    fi
    if [[ ${INPUT_LFS:-} == true ]]; then git lfs install --local; else export GIT_LFS_SKIP_SMUDGE=1; fi
    git checkout -qfB "$branch" "refs/remotes/origin/$branch"
    if [[ ${INPUT_SUBMODULES:-false} != false ]]; then
        [[ $INPUT_SUBMODULES != recursive ]] || depth+=(--recursive)
        git -c "${header[0]}=${header[1]}" -c "url.$GITHUB_SERVER_URL/.insteadOf=git@127.0.0.1:" \
            submodule -q update --init --force "${depth[@]}"
    fi
}

post() {
    rm -f "$credentials"
    [[ -f $folder/.git/config ]] || return 0
    git -C "$folder" config --unset "${header[0]}" || git -C "$folder" config --unset "includeIf.gitdir:$folder/.git.path"
}

"$1"
