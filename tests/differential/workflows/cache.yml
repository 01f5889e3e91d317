# The key comes from a file that a step has made. The first job fills the cache, and the second finds it full.
# also: nfs
on: push
jobs:
  cold:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      # alloc
      - name: Lock
        run: sed 's/>=/==/' requirements.in >requirements.txt
      - id: cache
        uses: actions/cache@v4
        with: {path: build/kernels, key: "kernels-${{ hashFiles('requirements.txt') }}"}
      - name: Compile
        if: steps.cache.outputs.cache-hit != 'true'
        run: mkdir -p build/kernels; ci/gpus >build/kernels/gemm.o; touch -d @1700000000 build/kernels/gemm.o
  warm:
    needs: cold
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      # alloc
      - name: Lock
        run: sed 's/>=/==/' requirements.in >requirements.txt
      - id: cache
        uses: actions/cache@v4
        with: {path: build/kernels, key: "kernels-${{ hashFiles('requirements.txt') }}"}
      - name: Use the kernels
        run: cat build/kernels/gemm.o; stat -c %Y build/kernels/gemm.o
