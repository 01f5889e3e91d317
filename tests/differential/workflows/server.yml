# A server outlives its step, and goes on writing its log while the later ones test it.
# also: nfs
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      # alloc
      - name: Start the server
        run: |
          nohup sh -c 'ci/gpus; until [ -s requests ]; do sleep 0.05; done; cat requests; echo stopped' >server.log 2>&1 &
          until [ -s server.log ]; do sleep 0.05; done
      - name: Test
        run: |
          echo "GET /health" >requests
          until grep -q stopped server.log; do sleep 0.05; done
      - uses: actions/upload-artifact@v4
        with: {name: log, path: server.log}
