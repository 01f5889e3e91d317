name: Build
description: Builds the kernels for the machine's GPUs.
inputs:
  target:
    description: The architecture.
outputs:
  library:
    description: What it has built.
    value: ${{ steps.compile.outputs.library }}
runs:
  using: composite
  steps:
    - id: compile
      shell: bash
      env:
        TARGET: ${{ inputs.target }}
      run: |
        "$GITHUB_ACTION_PATH/compile.sh"
        echo "library=build/$TARGET.so" >>"$GITHUB_OUTPUT"
        echo "BUILT_FOR=$TARGET" >>"$GITHUB_ENV"
    - shell: sh
      working-directory: build
      run: ls; ${{ github.action_path }}/../../../ci/gpus
