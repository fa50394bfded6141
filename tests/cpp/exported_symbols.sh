#!/bin/sh
# The library exports the functions of its headers, and nothing else. Arguments: nm, library, folder.
exported=$("$1" -D --defined-only "$2" | awk '{ print $3 }' | sort)
declared=$(sed -n 's/^RAPT_API .* \(rapt_[a-z_0-9]*\)(.*/\1/p' "$3"/*.h | sort)
printf 'exported:\n%s\n\ndeclared:\n%s\n' "$exported" "$declared"
[ -n "$declared" ] && [ "$exported" = "$declared" ]
