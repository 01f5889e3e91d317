# A composite action of another repository.
name: Probe
description: Counts the machine's GPUs.
runs:
  using: composite
  steps:
    - id: greet
      shell: bash
      run: echo counting
    - id: count
      shell: bash
      run: echo "count=$(find /dev/dri -name 'renderD*' | wc -l)" >>"$GITHUB_OUTPUT"
