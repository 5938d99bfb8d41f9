#!/bin/sh
# Generates rollout_grpc/v1 from proto/. With --check it only compares, and fails on a difference.
set -eu
PATH="$PWD/.tools/stubs/bin:$PATH"
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

python -m grpc_tools.protoc -Iproto --python_out="$out" --grpc_python_out="$out" \
    --mypy_out="quiet:$out" --mypy_grpc_out="quiet:$out" proto/rollout_grpc/v1/*.proto
echo '"""Generated from proto/ by `make stubs`. Do not edit."""' >"$out/rollout_grpc/v1/__init__.py"

if [ "${1:-}" != --check ]; then
    mkdir -p rollout_grpc/v1
    cp "$out"/rollout_grpc/v1/* rollout_grpc/v1/
elif ! diff -r -q -x __pycache__ "$out/rollout_grpc/v1" rollout_grpc/v1; then
    echo "The stubs in rollout_grpc/v1 are out of date. Run 'make stubs' and commit them." >&2
    exit 1
fi
