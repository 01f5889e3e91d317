# Steps and actions hand each other files through the runner's temporary folder.
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      # alloc
      - name: Test
        run: mkdir "$RUNNER_TEMP/reports"; ci/gpus >"$RUNNER_TEMP/reports/gpus.txt"
      - uses: actions/upload-artifact@v4
        with: {name: reports, path: "${{ runner.temp }}/reports"}
      - uses: actions/download-artifact@v4
        with: {name: reports, path: "${{ runner.temp }}/baseline"}
      - name: Compare
        run: diff -r ${{ runner.temp }}/baseline "$RUNNER_TEMP/reports"
