# Variables of the workflow, the job, a step and earlier steps, with secrets and values of several lines.
on: push
env:
  CI_DB_URL: postgres://user:password@db/tests
  LEVEL: workflow
jobs:
  test:
    runs-on: self-hosted
    env:
      HF_TOKEN: ${{ secrets.HF_TOKEN }}
      HF_HOME: ${{ github.workspace }}/build/models
      PYTHONPATH: ${{ github.workspace }}/tests/unit
      EMPTY: ""
    steps:
      - uses: actions/checkout@v4
      - name: Prepare
        run: echo "EARLY=$PWD/src" >>"$GITHUB_ENV"; echo "$PWD/ci" >>"$GITHUB_PATH"
      # alloc
      - name: Use what was prepared
        run: gpus; ls "$EARLY"; ls "$PYTHONPATH"
      - name: Set
        id: set
        run: |
          ci/gpus; echo "$CI_DB_URL" | cksum; echo "$HF_TOKEN" | cksum; echo "$LEVEL ${EMPTY-unset} $GITHUB_REF_NAME"
          mkdir -p "$HF_HOME" build/bin; touch "$HF_HOME/tiny"
          printf '#!/bin/sh\necho tool\n' >build/bin/tool; chmod +x build/bin/tool; echo "$PWD/build/bin" >>"$GITHUB_PATH"
          printf 'LEVEL=earlier\nNOTES<<END\none\n$(two)\nEND\nPYTHONPATH=%s/src\n' "$PWD" >>"$GITHUB_ENV"
          printf 'table<<END\na=1\n\nb=2\nEND\n' >>"$GITHUB_OUTPUT"
      - name: Read
        working-directory: tests
        env:
          TABLE: ${{ steps.set.outputs.table }}
        run: tool; echo "$LEVEL $NOTES $TABLE"; python3 -Bm model; cat "$GITHUB_EVENT_PATH"
      - name: Override
        env:
          LEVEL: step
        run: echo "$LEVEL"
