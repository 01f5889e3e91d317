# A local composite action builds twice, and later steps use its outputs, variables and files.
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      # alloc
      - uses: actions/checkout@v4
      - name: Build for MI300
        id: first
        uses: ./.github/actions/kernels
        with: {target: gfx942}
      - name: Build for MI355
        uses: ./.github/actions/kernels
        with: {target: gfx950}
      - name: Test
        run: cat ${{ steps.first.outputs.library }}; echo "$BUILT_FOR"
      - uses: actions/upload-artifact@v4
        with: {name: libraries, path: build/*.so}
