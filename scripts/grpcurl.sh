#!/bin/sh
# Puts grpcurl in .tools/bin, unless it is on the PATH. Its makers publish no Python package.
set -u
version=1.9.3
have() { command -v "$1" >/dev/null 2>&1; }

have grpcurl && exit 0
mkdir -p .tools/bin
for conda in micromamba mamba conda; do
    have $conda &&
        $conda create --yes --quiet --prefix "$PWD/.tools/conda" \
            --override-channels --channel conda-forge "grpcurl=$version" &&
        ln -sf ../conda/bin/grpcurl .tools/bin/grpcurl &&
        exit 0
done
have go &&
    GOBIN="$PWD/.tools/bin" go install "github.com/fullstorydev/grpcurl/cmd/grpcurl@v$version" &&
    exit 0

echo "grpcurl is not on the PATH, and neither conda nor Go could install it." >&2
if [ "${CI:-}" = true ]; then
    exit 1
fi
echo "LEFT OUT: the tests in which grpcurl lists, describes and calls the service." >&2
