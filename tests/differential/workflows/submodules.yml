# One job plans the matrix on the runner. Each leg then updates a submodule itself, with the checkout's token.
on: push
jobs:
  plan:
    runs-on: self-hosted
    outputs:
      sources: ${{ steps.plan.outputs.sources }}
    steps:
      - id: plan
        run: echo 'sources=["checkout", "remote"]' >>"$GITHUB_OUTPUT"
  test:
    needs: plan
    runs-on: self-hosted
    strategy:
      fail-fast: false
      matrix:
        source: ${{ fromJSON(needs.plan.outputs.sources) }}
    steps:
      - uses: actions/checkout@v4
      # alloc
      - name: Update the kernels
        run: |
          header=$(git config --get-urlmatch http.extraheader "$GITHUB_SERVER_URL/")
          git -c http.extraheader="$header" submodule -q update --init --depth 2 --${{ matrix.source }}
      - name: Test
        run: (ci/gpus; cat third_party/kernels/gemm.hip; git status --short) | tee latest.log
      - uses: actions/upload-artifact@v4
        with: {name: "log-${{ matrix.source }}", path: latest.log}
