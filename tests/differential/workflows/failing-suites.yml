# Suites fail in a container and leave markers. Later steps judge by those, and upload the logs all the same.
# branch: vendored
# fails: Single-GPU tests, Judge
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v6
        with: {submodules: recursive}
      # alloc
      - name: Choose the image
        id: image
        run: |
          echo "::group::Host"; ci/gpus; echo "::endgroup::"
          echo "tag=rig/rocm" >>$GITHUB_OUTPUT
          echo "LEVEL=3" >>$GITHUB_ENV
      - name: Start the container
        run: >-
          docker run -dt --name suites --network=host --device=/dev/dri --device=/dev/kfd
          -v "${{ github.workspace }}:/workspace" -w /workspace ${{ steps.image.outputs.tag }} >/dev/null
      - name: Single-GPU tests
        id: single
        continue-on-error: true
        run: |
          echo "started=yes" >>$GITHUB_OUTPUT
          docker exec -e LEVEL=${{ env.LEVEL }} suites sh -c '
            cat third_party/kernels/gemm.hip third_party/kernels/tools/report.sh third_party/tools/report.sh >single.log
            echo "level $LEVEL" >/tmp/inner.log
            touch FAILED_SINGLE; echo "::error::attention is wrong"; exit 3'
      - name: Judge
        run: |
          echo "${{ steps.single.outcome }} ${{ steps.single.outputs.started }}" | tee judged.log
          test ! -f FAILED_SINGLE
      - name: Publish
        run: touch published
      - name: Fetch the logs
        if: failure()
        run: docker cp suites:/tmp/inner.log . >/dev/null
      - if: always()
        uses: actions/upload-artifact@v4
        with: {name: logs, path: "*.log"}
      - name: Clean up
        if: always()
        run: docker rm -f suites
