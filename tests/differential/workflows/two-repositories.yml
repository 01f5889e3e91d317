# Two repositories side by side, one checked out before the alloc step and one after it.
on: push
defaults:
  run:
    working-directory: app
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
        with: {path: app}
      # alloc
      - uses: actions/checkout@v4
        with: {repository: team/tools, path: deps/tools}
      - name: Test
        run: tests/unit.sh; ci/gpus; sh ../deps/tools/report.sh; ls -A ..
      - name: Name the tools
        working-directory: ${{ github.workspace }}/deps/tools
        run: git log -1 --format=%s | tee "$GITHUB_WORKSPACE/tools.txt"
