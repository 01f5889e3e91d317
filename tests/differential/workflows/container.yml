# A script starts a container, the later steps enter it, and its report is uploaded.
# also: spur
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      # alloc
      - name: Start the container
        run: bash ci/start-container.sh
        env:
          GITHUB_WORKSPACE: ${{ github.workspace }}
      - name: Test
        run: |
          docker exec ci ci/gpus
          docker exec ci tests/unit.sh | tee -a "$GITHUB_STEP_SUMMARY"
      - if: always() && hashFiles('tests/reports/*.xml') != ''
        uses: actions/upload-artifact@v4
        with: {name: reports, path: tests/reports/*.xml}
      - name: Clean up
        if: always()
        run: docker rm -f ci
