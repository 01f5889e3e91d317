#!/bin/sh -e
# Runs every test beside it, and writes a report.
cd "$(dirname "$0")"
mkdir -p reports
for test in unit/*.sh; do sh "$test"; echo "<testcase name='$test'/>"; done >reports/unit.xml
echo "$(grep -c testcase reports/unit.xml) passed"
