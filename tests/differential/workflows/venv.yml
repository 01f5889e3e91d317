# One step makes a virtual environment in the workspace, and puts it on the PATH of the later ones.
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      # alloc
      - name: Install
        run: |
          /usr/bin/python3 -m venv --without-pip .venv
          cp src/model.py .venv/lib/*/site-packages
          echo "$PWD/.venv/bin" >>"$GITHUB_PATH"
          echo "PYTHONDONTWRITEBYTECODE=1" >>"$GITHUB_ENV"
      - name: Test
        run: python -m model; ci/gpus
      - name: Test again
        shell: python
        run: import model, os; os.system("ci/gpus >gpus.log")
      - uses: actions/upload-artifact@v4
        with: {name: log, path: gpus.log}
      - name: Uninstall
        run: rm -r .venv
