# One step builds an image from what another has made, and a third runs it.
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      # alloc
      - name: Write the Dockerfile
        run: printf '%s\n' 'FROM rig/rocm' 'COPY ci /ci' 'CMD ["/ci/gpus"]' >Dockerfile
      - name: Build
        run: docker build -q -t app:${{ github.sha }} . >/dev/null
      - name: Test
        run: docker run --rm --device /dev/kfd --device /dev/dri app:${{ github.sha }}
