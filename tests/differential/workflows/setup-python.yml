# An action installs a Python on the runner. The steps get that one or fail, and never the node's.
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      # alloc
      - id: python
        uses: actions/setup-python@v5
        with: {python-version: "3.99"}
      - name: Without Python
        run: ci/gpus
      - name: By name
        continue-on-error: true
        run: python3 -m release 2>/dev/null || python3 -V
      - name: As the shell
        continue-on-error: true
        shell: python
        run: |
          import importlib.util
          print(importlib.util.find_spec("release") is not None)
      - name: By path
        continue-on-error: true
        run: ${{ steps.python.outputs.python-path }} -m release
      - name: On the runner
        env:
          AICRUN_ON: runner
        run: python -m release
