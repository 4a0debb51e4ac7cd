#!/bin/sh
# Runs the bundle's checks, and goes on after a failure. Ranks share GPUs.
set -u
usage="usage: check.sh [cuda|wgpu|cpu|recorder] [--quick] [--out FOLDER] [--keep-caches] [--python PROGRAM]
  cuda              is the default
  recorder          rehearses the checks for cuda on a driver that runs no kernel, so the doctor must fail
  --quick           whether the kernels are right, and then their speed against PyTorch, within 500 s
                    [default: every check, within CHECK_SECONDS or 4 hours]
  --out FOLDER      takes outcomes.txt and each check's log as they come, and report.txt at the end [default: results]
  --keep-caches     keeps the compiled kernels and the trial's findings in FOLDER/caches, for the next run
  --python PROGRAM  a Python that has PyTorch [default: the first that is found]"
refuse() {
    printf '%s\n%s\n' "$1" "$usage" >&2
    exit 2
}
device=
quick=
results=results
keeps_caches=
python=
while [ $# -gt 0 ]; do
    case $1 in
    cuda | wgpu | cpu | recorder)
        [ -z "$device" ] || refuse "check.sh takes one device, not $device and $1"
        device=$1
        ;;
    --quick) quick=yes ;;
    --keep-caches) keeps_caches=yes ;;
    --out=?*) results=${1#*=} ;;
    --python=?*) python=${1#*=} ;;
    --out | --python)
        case ${2:--} in -*) refuse "$1 needs a path" ;; esac
        if [ "$1" = --out ]; then results=$2; else python=$2; fi
        shift
        ;;
    -h | --help) echo "$usage" && exit ;;
    *) refuse "check.sh does not take $1" ;;
    esac
    shift
done
device=${device:-cuda}
unset CDPATH
bundle=$(cd -- "$(dirname -- "$0")" && pwd) || exit 1
mkdir -p -- "$results" && results=$(cd -- "$results" && pwd) || exit 1
: >"$results/outcomes.txt" || exit 1
rm -f "$results/report.txt" "$results"/cublaslt-*.log "$results"/cudnn-*.log "$results"/rows-*.log "$results"/rows-*.json

# Outside any Cargo project, CubeCL keeps its kernels in the user's cache. Relative paths must survive the move.
case $python in /*) ;; */*) python=$PWD/$python ;; esac
case ${CUDA_PATH:-/} in /*) ;; *) export CUDA_PATH="$PWD/$CUDA_PATH" ;; esac
work=$(mktemp -d) && cd "$work" || exit 1
export TMPDIR="$work"
running=
is_stopped=
trap 'rm -rf "$work"' EXIT
trap 'is_stopped=yes; [ -z "$running" ] || kill "$running"' INT TERM HUP
caches=$work/caches
[ -z "$keeps_caches" ] || caches=$results/caches
export XDG_CACHE_HOME="$caches" CUDA_CACHE_PATH="$caches/driver"
export TORCHINDUCTOR_CACHE_DIR="$caches/inductor" TRITON_CACHE_DIR="$caches/triton"
# Each library writes its errors to a file for each process.
export CUBLASLT_LOG_LEVEL=1 CUBLASLT_LOG_FILE="$results/cublaslt-%i.log"
export CUDNN_LOGLEVEL_DBG=1 CUDNN_LOGDEST_DBG="$results/cudnn-%i.log"

is_rehearsal=
if [ "$device" = recorder ]; then
    device=cuda
    is_rehearsal=yes
    echo "A rehearsal on the recorder: no kernel runs, and no figure is a speed." | tee "$results/outcomes.txt"
    mkdir recorder
    for name in libcuda.so libnccl.so.2 libcublasLt.so.13 libcudnn.so.9 libcudnn_graph.so.9; do
        ln -s "$bundle/libburn_ddp_testkit.so" "recorder/$name"
    done
    printf '#!/bin/sh\necho "H100 on the recorder, none"\n' >recorder/nvidia-smi
    chmod +x recorder/nvidia-smi
    export PATH="$work/recorder:$PATH" LD_LIBRARY_PATH="$work/recorder" BURN_DDP_RECORDING="$work/recorder"
    export CUBECL_AUTOTUNE_LEVEL=full
fi
[ "$device" = cpu ] || export BURN_DDP_TEST_DEVICE="$device"

start=$(date +%s)
# Each rank on a GPU needs about three cores, but tests mostly wait for the compiler.
threads=$((($(nproc) + 3) / 4))

# outcome_of STATUS: what the check that has just ended has shown.
outcome_of() {
    if [ -n "$is_stopped" ]; then
        echo "FAILED: interrupted"
    elif [ "$1" = 124 ]; then
        echo "FAILED: out of time"
    elif [ -n "$is_rehearsal" ] && [ "$name" = doctor ]; then
        grep -q "gave a wrong result" "$log" && echo "refused the recorder, as it must" || echo "FAILED: no trial"
    elif [ "$1" != 0 ]; then
        echo "FAILED: exit code $1"
    elif grep -q "PyTorch was not found" "$log"; then
        [ -n "$is_rehearsal" ] && echo "ran without PyTorch" || echo "FAILED: no PyTorch that can use $device"
    elif grep -q MISSED "$log"; then
        echo "ran, and missed a target"
    else
        echo passed
    fi
}

# check NAME PROGRAM ARGUMENTS...: it is stopped at the deadline, which counts in seconds from the start.
check() {
    [ -z "$is_stopped" ] || return 0
    name=$1
    program=$2
    shift 2
    began=$(date +%s)
    left=$((start + deadline - began))
    log=$results/$name.log
    if [ ! -x "$bundle/$program" ]; then
        echo "$program is in the archive that ends in -$program.tar.xz: unpack that too" >"$log"
        outcome="FAILED: $program is missing"
    elif [ $left -le 0 ]; then
        echo "it was not started" >"$log"
        outcome="FAILED: out of time"
    else
        timeout --kill-after 5 $left "$bundle/$program" "$@" >"$log" 2>&1 &
        running=$!
        wait $running
        outcome=$(outcome_of $?)
        # A signal ends the first wait early.
        wait
        running=
    fi
    printf '%-14s %5s s  %s\n' "$name" $(($(date +%s) - began)) "$outcome" | tee -a "$results/outcomes.txt"
    case $outcome in FAILED*) grep -i -m 1 '^error' "$log" | sed 's/^/    /' ;; esac
}

# On a GPU the doctor runs the trial, which holds every family of kernels to Burn's operations on the CPU.
doctor() {
    check doctor burn-ddp-doctor --device "$device"
    # Kernels that do not run have failed that trial, and the rest of a rehearsal is about them.
    [ -z "$is_rehearsal" ] || export BURN_DDP_LAYERS=fused
}

# example NAME PROGRAM FLAGS...
example() {
    check "$@" --device "$device" --ranks 2 --share-gpus --out "$work/$1"
}

# rows NAME PREFIXES: nothing runs beside them, since they are timed.
rows() {
    check "rows-$1" burn-ddp-bench --device "$device" --only "$2" --rounds 5 --out "$work/bench" \
        --json "$results/rows-$1.json" ${python:+--python "$python"}
}

# The fast recipe, on the CIFAR-10 that CIFAR names, or else for a few steps on noise in that format.
fast_recipe() {
    if [ -n "${CIFAR:-}" ]; then
        example recipe resnet-cifar --recipe fast --precision "$1" --data "$CIFAR"
        return
    fi
    mkdir -p "$work/noise"
    for file in data_batch_1 data_batch_2 data_batch_3 data_batch_4 data_batch_5 test_batch; do
        LC_ALL=C tr -dc '\000-\011' </dev/urandom | head -c $((3073 * 400)) >"$work/noise/$file.bin"
    done
    example recipe resnet-cifar --recipe fast --precision "$1" --data "$work/noise"
}

quick_checks() {
    deadline=180
    doctor
    deadline=240
    example resnet resnet-cifar --max-steps 40
    case $device in
    cuda)
        deadline=305 && rows resnet20 pytorch/resnet20/f32,pytorch/resnet20/bf16,pytorch/resnet20/replay
        deadline=370 && rows gpt pytorch/gpt/f32,pytorch/gpt/bf16
        deadline=440 && rows llama pytorch/llama/bf16
        deadline=490 && rows resnet18 pytorch/resnet18/f32,pytorch/resnet18/bf16
        ;;
    wgpu) deadline=490 && rows overhead overhead ;;
    cpu) deadline=490 && rows resnet20 pytorch/resnet20/f32 ;;
    esac
}

all_checks() {
    deadline=${CHECK_SECONDS:-14400}
    doctor
    check kernels test-kernels
    check layers test-layers --test-threads 1
    check group test-group --test-threads $threads
    check parity burn-ddp-parity "$bundle/cases" --device "$device" --sharding none,optimizer,gradients,parameters
    example resnet resnet-cifar
    example resnet-replay resnet-cifar --replay
    example char-gpt char-gpt --max-steps 40
    if [ "$device" = wgpu ]; then fast_recipe full; else fast_recipe bf16; fi
    if [ "$device" = wgpu ]; then
        # Many of the other rank tests need bf16, and the host's costs are those over NCCL.
        check devices test-ranks --test-threads $threads --include-ignored devices:: batch_norm:: --skip a_steady_step
        return
    fi
    # These tests read the checkout.
    check ranks test-ranks --test-threads $threads --skip format_version --skip module_order
    [ "$device" = cuda ] || return
    check devices test-ranks --test-threads $threads --ignored devices:: replay::
    rows pytorch pytorch/,recipe/
}

if [ -n "$quick" ]; then quick_checks; else all_checks; fi

# The report has all that the doctor and the rows printed, the end of each failure, and the libraries' first errors.
{
    cat "$results/outcomes.txt"
    while read -r name _ _ outcome; do
        case $name:$outcome in
        doctor:* | rows-*:* | *:FAILED*) printf '\n== %s\n' "$name" && tail -n 200 "$results/$name.log" ;;
        esac
    done <"$results/outcomes.txt"
    for log in "$results"/cublaslt-*.log "$results"/cudnn-*.log; do
        if [ -s "$log" ]; then printf '\n== %s\n' "${log##*/}" && head -n 20 "$log"; else rm -f "$log"; fi
    done
} >"$results/report.txt"
echo "wrote $results/report.txt after $(($(date +%s) - start)) s"
! grep -q FAILED "$results/outcomes.txt"
