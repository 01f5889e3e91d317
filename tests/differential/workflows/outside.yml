# Each machine has its own home and its own path to the workspace, and another repository's action stays on the runner.
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      # alloc
      - uses: actions/cache@v4
        with: {path: ~/.cache/downloads, key: downloads}
      - name: Download
        run: mkdir -p ~/.cache/downloads; touch ~/.cache/downloads/wheel
      - name: Configure
        run: echo "source=$PWD/src" | tee configuration
      - uses: team/probe@v1
