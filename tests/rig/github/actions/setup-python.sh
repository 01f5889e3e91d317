#!/bin/bash
# actions/setup-python. Only the Python that it puts in the tool cache has the module `release`.
set -euo pipefail
prefix=$RUNNER_TOOL_CACHE/Python/$INPUT_PYTHON_VERSION/x64
/usr/bin/python3 -m venv --without-pip "$prefix"
for site in "$prefix"/lib/*/site-packages; do echo "print('Python $INPUT_PYTHON_VERSION')" >"$site/release.py"; done
touch "$prefix.complete"
printf '%s\n' "$prefix" "$prefix/bin" >>"$GITHUB_PATH"
printf '%s\n' {pythonLocation,Python_ROOT_DIR,Python3_ROOT_DIR}"=$prefix" \
    "PKG_CONFIG_PATH=$prefix/lib/pkgconfig" "LD_LIBRARY_PATH=$prefix/lib" >>"$GITHUB_ENV"
echo "python-path=$prefix/bin/python" >>"$GITHUB_OUTPUT"
