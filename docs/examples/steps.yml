# One job on the cluster for a whole workflow job. Only `defaults` and the first step are aicrun's.
name: steps
on: push

jobs:
  test:
    runs-on: self-hosted
    env:
      IMAGE: rocm/pytorch
    defaults:
      run:
        shell: aicrun step {0}
    steps:
      - uses: OWNER/aicrun@main
        with:
          mode: alloc
          host: ${{ vars.HEAD_NODE }}
          gpus: 2

      - id: server
        run: |
          docker run -d --name server --device /dev/kfd --device /dev/dri -v ${{ github.workspace }}:/src "$IMAGE" sleep 3600
          echo "name=server" >> "$GITHUB_OUTPUT"
          echo "SUITE=unit" >> "$GITHUB_ENV"

      - run: docker exec ${{ steps.server.outputs.name }} rocminfo

      - working-directory: tests
        run: docker exec server "/src/tests/$SUITE.sh" | tee report.txt

      - if: always()
        run: cat tests/report.txt >> "$GITHUB_STEP_SUMMARY"
