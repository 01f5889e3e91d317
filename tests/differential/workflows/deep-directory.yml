# Steps start in folders that earlier ones have made, also deep and empty ones.
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      # alloc
      - name: Configure
        run: mkdir -p build/rocm/gfx942/release "build/with space/a/b"
      - name: Build
        working-directory: build/rocm/gfx942/release
        run: $GITHUB_WORKSPACE/ci/gpus >library.so
      - name: Install
        working-directory: build/with space/a/b
        run: cp ../../../rocm/*/*/library.so .; cat library.so
