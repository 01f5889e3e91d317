# Three stages on a cluster. The build reaches the later ones through AICRUN_ARTIFACTS,
# which also survives "re-run failed jobs".
name: GPU tests
on: [push]

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  build:
    runs-on: self-hosted
    steps:
      - uses: OWNER/aicrun@main
        with:
          host: ${{ vars.HEAD_NODE }}
          run: |
            ./ci/build.sh app:${{ github.sha }}
            docker save app:${{ github.sha }} >"$AICRUN_ARTIFACTS/image.tar"

  smoke-test:
    needs: build
    runs-on: self-hosted
    steps:
      - uses: OWNER/aicrun@main
        with:
          host: ${{ vars.HEAD_NODE }}
          gpus: 1
          options: --time 10 --queue-timeout 1h
          run: |
            docker load <"$AICRUN_ARTIFACTS/image.tar"
            docker run --rm --device /dev/kfd --device /dev/dri app:${{ github.sha }} smoke-test

  tiny-test:
    needs: smoke-test
    runs-on: self-hosted
    steps:
      - uses: OWNER/aicrun@main
        env:
          MODEL_TOKEN: ${{ secrets.MODEL_TOKEN }}
        with:
          host: ${{ vars.HEAD_NODE }}
          gpus: 2
          env: MODEL_TOKEN
          collect: reports/*.xml
          run: |
            docker load <"$AICRUN_ARTIFACTS/image.tar"
            docker run --rm --device /dev/kfd --device /dev/dri -e MODEL_TOKEN -v "$PWD/reports:/reports" \
              app:${{ github.sha }} tiny-test
