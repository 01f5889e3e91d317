# A shallow checkout, whose token lies in RUNNER_TEMP. The steps fetch the history and the LFS files themselves.
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v6
      # alloc
      - name: As checked out
        run: git log --format=%s; git tag; head -1 tests/weights.bin
      - name: Fetch the history
        run: git fetch -q --unshallow --tags origin; git describe
      - name: Fetch the weights
        run: git lfs install --local >/dev/null; git lfs pull >/dev/null; wc -l tests/weights.bin
      - name: Commit a result
        env:
          GIT_AUTHOR_DATE: 2026-01-02T00:00:00Z
          GIT_COMMITTER_DATE: 2026-01-02T00:00:00Z
        run: |
          echo 42 >score; git add score
          git -c user.name=ci -c user.email=ci@example.invalid commit -qm 'Note the score'
