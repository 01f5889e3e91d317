# Legs run side by side, each with a container of the same name. One fails, which the others must not notice.
# fails: Test
on: push
jobs:
  test:
    runs-on: self-hosted
    strategy:
      fail-fast: false
      matrix:
        part: [0, 1]
    steps:
      - uses: actions/checkout@v4
      # alloc
      - name: Start the container
        run: bash ci/start-container.sh; echo ${{ matrix.part }} >part
      - name: Test
        run: docker exec ci sh -c '(cat part; ci/gpus) | tee part.log; exit $(cat part)'
      - if: always()
        uses: actions/upload-artifact@v4
        with: {name: "part-${{ matrix.part }}", path: part.log}
      - name: Clean up
        if: always()
        run: docker rm -f ci
