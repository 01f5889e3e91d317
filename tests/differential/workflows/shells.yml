# Each kind of shell, with the flags that GitHub gives it. Only a step that names bash has pipefail.
# fails: Named bash, Named sh
# also: spur
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      # alloc
      - name: No shell named
        run: ci/gpus; seq 200000 | head -1; echo "$-"; cat
      - name: Named bash
        shell: bash
        continue-on-error: true
        run: ci/gpus; false | true; echo unreachable
      - name: Named sh
        shell: sh
        continue-on-error: true
        run: ci/gpus; echo "bash=${BASH_VERSION:-no}"; false; echo unreachable
      - name: Named python
        shell: python
        run: |
          import os
          os.system("ci/gpus")
          with open(os.environ["GITHUB_OUTPUT"], "a") as outputs:
              print(f"name={__name__}", file=outputs)
      - name: A login shell
        shell: bash -l {0}
        run: false; PATH=$PATH:/run/rig/bin ci/gpus; shopt -q login_shell
      - uses: ./.github/actions/kernels
        with: {target: gfx942}
