#!/usr/bin/env bash
# Runs all GPU tests and benchmarks. Usage: scripts/gpu.sh [DIRECTORY]
# On an offline machine, DIRECTORY holds the parts that scripts/pack_gpu_bundle.py wrote.
set -euo pipefail
bundle=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD:$PWD/kernels:$PWD/weights"

if [ -n "$bundle" ]; then
  if [ ! -d "$bundle/packages" ]; then
    cat "$bundle"/part-[0-9][0-9] | tar -x -C "$bundle"
    # The checkout is installed for its metadata only, since it comes first on the path.
    python -m pip install -q --no-index --no-deps --no-build-isolation --ignore-requires-python \
      --target "$bundle/packages" "$bundle"/wheels/*.whl .
  fi
  export PYTHONPATH="$PYTHONPATH:$bundle/packages" VIDSHADOW_CACHE="$bundle/cache"
  export HF_HUB_CACHE="$bundle/hub" HF_HUB_OFFLINE=1
fi

# Without a GPU, the tests would pass on emulated CUDA.
nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
tests=(tests/test_backends.py tests/test_kernels.py tests/test_surfaces.py)
status=0
OMP_NUM_THREADS=2 python -m pytest -q -n auto --maxprocesses 6 --dist load --tb=short \
  --continue-on-collection-errors "${tests[@]}" || status=$?
python benchmarks/gpu_throughput.py || status=$?
exit $status
