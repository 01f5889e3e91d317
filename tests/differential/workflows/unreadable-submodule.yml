# The repository has a submodule that CI cannot read and does not need.
# branch: internal
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      # alloc
      - uses: actions/checkout@v4
      - name: Test
        run: git submodule status; tests/unit.sh; ci/gpus
