# A GPU workflow on a runner that has only SSH. The step "Get GPUs" is all that aicrun adds to it.
name: steps
on: push

jobs:
  test:
    runs-on: self-hosted
    env:
      IMAGE: rocm/pytorch
    steps:
      - uses: actions/checkout@v4

      - name: Get GPUs
        uses: OWNER/aicrun@main
        with:
          mode: alloc
          host: ${{ vars.HEAD_NODE }}
          gpus: 2

      - name: Start the container
        run: |
          docker run -d --name server --device /dev/kfd --device /dev/dri \
            -v "${{ github.workspace }}:/src" -w /src "$IMAGE" sleep 3600

      - name: List the GPUs
        run: docker exec server rocminfo

      - name: Test
        run: docker exec server tests/unit.sh >>"$GITHUB_STEP_SUMMARY"

      - if: always() && hashFiles('tests/reports/*.xml') != ''
        uses: actions/upload-artifact@v4
        with:
          name: reports
          path: tests/reports/*.xml
