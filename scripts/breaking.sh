#!/bin/sh
# Fails if the proto would break a client of the given commit.
set -eu
if ! git cat-file -e "$1" 2>/dev/null; then
    echo "buf breaking is left out: this copy has no history, so it lacks the released commit $1."
    exit 0
fi
released=$(mktemp -d)
trap 'rm -r "$released"' EXIT
git archive "$1" buf.yaml proto | tar -x -C "$released"
buf breaking --against "$released"
