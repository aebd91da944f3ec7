#!/usr/bin/env bash
# configure.sh STORAGE TRACKING: set this node's environment, which Ray and its jobs inherit.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

printf 'export PATH=%q:$PATH KUAISIM_STORAGE=%q MLFLOW_TRACKING_URI=%q RAY_USAGE_STATS_ENABLED=0\n' \
  "$root/venv/bin" "$1" "$2" >"$root/environment"
line=$(printf '. %q' "$root/environment")
grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >>~/.bashrc
