# Both sides delete, rename and replace files. A second checkout cleans up, and at last a step empties the workspace.
# also: nfs
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      # alloc
      - name: Rearrange
        run: |
          ci/gpus; rm requirements.in; mv src source; ln -s source src; chmod -x tests/unit.sh
          rm -r tests/unit; echo file >tests/unit; rm compose.yaml; mkdir -p compose.yaml/empty build; echo old >build/stale
          sed -i s/tuned/TUNED/ source/model.py; ln -s nowhere dangling
      - uses: actions/upload-artifact@v4
        with: {name: rearranged, path: "tests/unit* source requirements.in"}
      - uses: actions/checkout@v4
      - name: Look
        run: git status --short --ignored; find . -path ./.git -prune -o -printf '%M %p\n' | sort
      - name: Empty the workspace
        run: find "$GITHUB_WORKSPACE" -mindepth 1 -delete
      - name: Look again
        run: ls -A; echo last >last
