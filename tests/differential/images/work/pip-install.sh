#!/bin/sh
# Make a wheel, install it where the venv cannot be written to, and import it.
set -e
mkdir -p .wheel/hello-1.dist-info
cd .wheel
echo 'print("hello from a wheel")' >hello.py
printf 'Metadata-Version: 2.1\nName: hello\nVersion: 1\n' >hello-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >hello-1.dist-info/WHEEL
: >hello-1.dist-info/RECORD
python -m zipfile -c hello-1-py3-none-any.whl hello.py hello-1.dist-info
cd ..
pip install --quiet --no-index --disable-pip-version-check --user .wheel/hello-1-py3-none-any.whl
python -c 'import hello'
