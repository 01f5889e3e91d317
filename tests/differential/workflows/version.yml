# The version, the branch and the tests to run all come from git. The job tags, and an action reads that.
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      # alloc
      - uses: actions/checkout@v4
        with: {fetch-depth: 0, lfs: true}
      - name: Version
        id: version
        run: |
          git diff-index --name-only HEAD
          echo "version=$(git describe --tags --dirty)" >>"$GITHUB_OUTPUT"
          echo "branch=$(git rev-parse --abbrev-ref HEAD)" >>"$GITHUB_OUTPUT"
          git fetch -q origin main
          git diff --name-only origin/main...HEAD
      - name: Test
        run: |
          git ls-files 'tests/unit/*' | xargs -rn1 sh -x
          wc -l tests/weights.bin; ci/gpus
          echo ${{ steps.version.outputs.version }} >VERSION
          git tag tested
      - uses: actions/upload-artifact@v4
        with: {name: version, path: VERSION}
