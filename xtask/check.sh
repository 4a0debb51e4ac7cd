#!/bin/sh
# Runs the bundle's checks on `cuda` or `cpu`, and goes on after a failure. Ranks share GPUs.
set -u
cd "$(dirname "$0")" || exit 1
device=${1:-cuda}
[ "$device" = cuda ] && export BURN_DDP_TEST_DEVICE=cuda
failed=

check() {
    echo "== $*"
    timeout "${CHECK_SECONDS:-3600}" "$@" || failed="$failed $1"
}

check ./burn-ddp-doctor --device "$device"
check ./test-kernels
check ./test-layers --test-threads 1
check ./test-group --test-threads 1
check ./burn-ddp-parity cases --device "$device" --sharding none,optimizer,gradients,parameters
check ./resnet-cifar --device "$device" --ranks 2 --share-gpus --out "$(mktemp -d)"
check env BURN_DDP_LAYERS=fused ./resnet-cifar --device "$device" --ranks 2 --share-gpus --out "$(mktemp -d)"
check ./char-gpt --device "$device" --ranks 2 --share-gpus --max-steps 40
# The fixtures' tests read the checkout.
check ./test-ranks --test-threads 1 --skip format_version
[ "$device" = cpu ] || check ./test-ranks --test-threads 1 --ignored devices::

[ -z "$failed" ] || { echo "failed:$failed"; exit 1; }
echo "all checks passed"
