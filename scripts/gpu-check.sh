#!/bin/sh
# Tests and measures the CUDA path within a time limit, most useful results first.
# It downloads nothing, and leaves the Python's own packages as they are.
set -eu
python=${PYTHON:-python3}
device=${DEVICE:-cuda}
# A rehearsal runs the kernels in Triton's interpreter, which is slow.
[ "$device" = cpu ] && usual_limit=3600 || usual_limit=570
deadline=$(($(date +%s) + ${TIME_LIMIT:-$usual_limit}))
left() { echo $((deadline - $(date +%s))); }

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
if [ -d out/gpu-bundle ]; then
    "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$site" \
        out/gpu-bundle/*.whl
fi
export PYTHONPATH="$PWD:$PWD/clients:$site${PYTHONPATH:+:$PYTHONPATH}"
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_PROGRESS_BARS=1
export PYTHONUNBUFFERED=1 GPU_CHECK_DEVICE="$device"
unset PYTHONDONTWRITEBYTECODE
if [ "$device" = cpu ]; then
    export CUDA_VISIBLE_DEVICES=
elif ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "$python sees no GPU. Name another with PYTHON=..., or rehearse with DEVICE=cpu." >&2
    exit 1
fi

status=0
check() {
    seconds=$(($(left) / $1))
    shift
    # An interrupt makes pytest report on the tests that it has run.
    timeout --signal INT --kill-after 10 $seconds "$python" -m pytest -p no:cacheprovider \
        --verbose --tb=short --durations=5 "$@" || status=1
}
# Much of their time goes to building kernels, so the files run side by side.
check 3 --numprocesses auto --maxprocesses 6 --dist loadfile --no-loadscope-reorder \
    tests/gpu/test_parity.py tests/gpu/test_updates.py tests/cuda/test_engine.py \
    tests/cuda/test_kernels.py tests/cuda/test_sampling.py tests/cuda/test_selection.py \
    tests/cuda/test_hybrids.py
check 6 tests/gpu/test_memory.py
"$python" -m benchmarks.gpu --device "$device" --seconds $(($(left) - 10)) || status=1
exit $status
