# Workflow commands name files, which the runner reads or links to.
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      # alloc
      - name: Add matchers
        run: |
          echo "::add-matcher::.github/matchers/lint.json"
          echo "::add-matcher::$GITHUB_WORKSPACE/.github/matchers/lint.json"
          sed s/lint/types/ .github/matchers/lint.json >types.json; echo "::add-matcher::types.json"
      - name: Lint
        run: |
          ci/gpus
          echo "::warning file=src/model.py,line=1::unused import"
          echo "::remove-matcher owner=lint::"
          printf '| Test | Result |\n|---|---|\n| größe | ✓ |\n' >>"$GITHUB_STEP_SUMMARY"
      - name: Hide a value
        run: value=$(echo sword)fish; echo "::add-mask::$value"; echo "it is $value"
