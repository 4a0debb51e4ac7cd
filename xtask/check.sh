#!/bin/sh
# Runs the bundle's checks, goes on after a failure, and writes report.txt. Ranks share GPUs.
#     check.sh [cuda|wgpu|cpu]            every check
#     check.sh [cuda|wgpu|cpu] --quick    the most valuable checks, and the rows against PyTorch, within ten minutes
set -u
cd "$(dirname "$0")" || exit 1
device=cuda
quick=
for argument in "$@"; do
    case $argument in
    cuda | wgpu | cpu) device=$argument ;;
    --quick) quick=yes ;;
    *) echo "usage: check.sh [cuda|wgpu|cpu] [--quick]" >&2 && exit 2 ;;
    esac
done
[ "$device" = cpu ] || export BURN_DDP_TEST_DEVICE="$device"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
start=$(date +%s)
# Each rank on a GPU needs about three cores, but tests mostly wait for the compiler.
threads=$((($(nproc) + 3) / 4))

# check NAME COMMAND...: it is stopped at the deadline, which counts in seconds from the start.
check() {
    name=$1
    shift
    began=$(date +%s)
    left=$((start + deadline - began))
    if [ $left -gt 0 ]; then
        timeout --kill-after 5 $left "$@" >"$work/$name.log" 2>&1
        case $? in
        0) outcome=passed ;;
        124) outcome="FAILED: out of time" ;;
        *) outcome=FAILED ;;
        esac
    else
        echo "it was not started" >"$work/$name.log"
        outcome="FAILED: out of time"
    fi
    printf '%-14s %5s s  %s\n' "$name" $(($(date +%s) - began)) "$outcome" | tee -a "$work/outcomes"
}

# resnet NAME FLAGS...
resnet() {
    run=$1
    shift
    check "$run" ./resnet-cifar --device "$device" --ranks 2 --share-gpus --out "$work/$run" "$@"
}

quick_checks() {
    # On a GPU the doctor runs the kernels' trial. Nothing runs beside it or the rows, since both are timed.
    deadline=180
    check doctor ./burn-ddp-doctor --device "$device"
    deadline=420
    rows=pytorch/resnet20
    [ "$device" = cuda ] && rows=$rows,pytorch/resnet18,pytorch/gpt
    [ "$device" = wgpu ] && rows=overhead
    check rows ./burn-ddp-bench --device "$device" --only $rows --rounds 5 --out "$work/bench"
    deadline=585
    check kernels ./test-kernels &
    check group ./test-group default_transport &
    check replay ./test-ranks replay::replays &
    resnet resnet &
    wait
}

all_checks() {
    deadline=${CHECK_SECONDS:-14400}
    check doctor ./burn-ddp-doctor --device "$device"
    check kernels ./test-kernels
    check layers ./test-layers --test-threads 1
    check group ./test-group --test-threads $threads
    check parity ./burn-ddp-parity cases --device "$device" --sharding none,optimizer,gradients,parameters
    resnet resnet
    resnet resnet-replay --replay
    check char-gpt ./char-gpt --device "$device" --ranks 2 --share-gpus --max-steps 40 --out "$work/char-gpt"
    if [ "$device" = wgpu ]; then
        # Many of the other rank tests need bf16, and the host's costs are those over NCCL.
        check devices ./test-ranks --test-threads $threads --include-ignored devices:: batch_norm:: --skip a_steady_step
        return
    fi
    # These tests read the checkout.
    check ranks ./test-ranks --test-threads $threads --skip format_version --skip module_order
    [ "$device" = cpu ] || check devices ./test-ranks --test-threads $threads --ignored devices:: replay::
}

if [ -n "$quick" ]; then quick_checks; else all_checks; fi

# The report has all that the doctor and the rows printed, and the end of each failure.
{
    cat "$work/outcomes"
    while read -r name _ _ outcome; do
        case $name:$outcome in
        doctor:* | rows:* | *:FAILED*) printf '\n== %s\n' "$name" && tail -n 200 "$work/$name.log" ;;
        esac
    done <"$work/outcomes"
} >report.txt
echo "wrote $PWD/report.txt"
! grep -q FAILED "$work/outcomes"
