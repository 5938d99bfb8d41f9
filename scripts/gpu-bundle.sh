#!/bin/sh
# Downloads what an offline GPU host with PyTorch's usual stack lacks, for scripts/gpu-check.sh.
set -eu
bundle=out/gpu-bundle
most_mib=60

rm -rf $bundle
"${PYTHON:-python3}" -m pip download --quiet --no-deps --only-binary :all: --dest $bundle \
    --python-version "${GPU_PYTHON_VERSION:-3.12}" --implementation cp \
    --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
    --constraint requirements/dev.txt --requirement requirements/gpu-bundle.txt
mib=$(du -sm $bundle | cut -f1)
if [ "$mib" -ge $most_mib ]; then
    echo "$bundle takes $mib MiB, and must stay under $most_mib." >&2
    exit 1
fi
echo "$bundle takes $mib MiB. Copy it with this checkout to the GPU host, and run: make gpu-check"
