# One job builds a wheel and names it by its full path. The next downloads it, and has no checkout.
# also: paramiko
on: push
jobs:
  build:
    runs-on: self-hosted
    outputs:
      sum: ${{ steps.build.outputs.sum }}
    steps:
      - uses: actions/checkout@v4
      # alloc
      - name: Build
        id: build
        run: |
          mkdir -p build/dist; seq 300000 | gzip -n >"build/dist/app 1.2.whl"; cp ci/gpus build/dist
          echo "folder=$PWD/build/dist" >>"$GITHUB_OUTPUT"
          echo "sum=$(cksum <build/dist/*.whl)" >>"$GITHUB_OUTPUT"
          echo "NOTES=$GITHUB_WORKSPACE/notes.md" >>"$GITHUB_ENV"; echo built >notes.md
      - uses: actions/upload-artifact@v4
        with: {name: wheel, path: "${{ steps.build.outputs.folder }}"}
      - uses: actions/upload-artifact@v4
        with: {name: notes, path: "${{ env.NOTES }}"}
  test:
    needs: build
    runs-on: self-hosted
    steps:
      # alloc
      - uses: actions/download-artifact@v4
        with: {name: wheel, path: wheels}
      - name: Test the wheel
        run: test "$(cksum <wheels/*.whl)" = "${{ needs.build.outputs.sum }}"; sh wheels/gpus
