#!/usr/bin/env bash
# install.sh [PACKAGE...]: install the wheel from `make wheel` on this node, at the tested versions.
#
# Ray needs the same Python on every node, down to the patch version. KUAISIM_PYTHON names that
# version, and a node that lacks it downloads it with uv. On a node without a GPU, the argument
# --torch-backend=cpu skips the CUDA libraries. With an NVIDIA driver older than 580, give
# --torch-backend=cu126.
set -euo pipefail
cd "$(dirname "$0")/.."

version=${KUAISIM_PYTHON:-3.11.18}
python=${PYTHON:-python3}
refuse() { echo "$*" >&2; exit 1; }
matches() { [[ $("$1" --version 2>&1) == "Python $version" ]]; }

[[ $version =~ ^3\.1[1-4]\.[0-9]+$ ]] ||
  refuse "kuaisim needs Python 3.11 to 3.14. KUAISIM_PYTHON must be a full version in that range," \
    "such as 3.12.3, but it is $version."
wheel=$(ls -t dist/kuaisim-*.whl | head -n 1)

if ! matches "$python"; then
  tools=$(mktemp -d)
  trap 'rm -rf "$tools"' EXIT
  "$python" -m venv "$tools"
  "$tools/bin/pip" install --quiet --constraint constraints.txt uv
  locate() { "$tools/bin/uv" python find --system --no-project "$version" 2>/dev/null; }
  locate >/dev/null || "$tools/bin/uv" python install --no-bin "$version" ||
    refuse "Ray needs Python $version on every node, but this node has $("$python" --version) and" \
      "could not download $version. Install it here, or put KUAISIM_PYTHON=X.Y.Z before this" \
      "command in the cluster's YAML to name a version that every node has."
  python=$(locate)
fi

matches venv/bin/python || rm -rf venv
# The wheel may have changed while its version has not.
"$python" cluster/make_venv.py venv --reinstall-package=kuaisim "$wheel" "$@"
