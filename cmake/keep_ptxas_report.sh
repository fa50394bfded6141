#!/bin/sh
# Runs a compile command, and moves what ptxas says of each kernel into OBJECT.ptxas.
for word; do
  [ "$previous" = -o ] && report=$word.ptxas
  previous=$word
done
"$@" 2>"$report"
status=$?
grep -v -e '^ptxas info' -e 'bytes stack frame' "$report" >&2
exit $status
