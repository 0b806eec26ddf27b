#!/bin/sh
# Checks vramshare on a real card: run.sh [RESULTS_FOLDER] [PART]...
# It needs no network, changes no setting of a card, and ends each part within five minutes.
# It exits with 0 if all has passed, 1 if a check has failed, 2 if it cannot run, and 3 if something was missing.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
results=${1:-results}
[ $# = 0 ] || shift
# The most telling come first. Managed memory can hang a card, so that part runs only when it is named.
usual='cap programs full suspend product loads agent compute'
parts=${*:-$usual}

refuse() {
    echo "error: $1" >&2
    exit 2
}
for part in $parts; do
    case " $usual managed " in *" $part "*) ;; *) refuse "there is no part '$part'; the parts are $usual managed" ;; esac
done
command -v nvidia-smi >/dev/null || refuse "nvidia-smi is not on PATH; run this on a machine with NVIDIA's driver"
ask() { timeout -s KILL 10 nvidia-smi --query-gpu="$1" --format=csv,noheader,nounits | sed -n 1p; }
CUDA_VISIBLE_DEVICES=$(ask uuid)
case $CUDA_VISIBLE_DEVICES in GPU-*) ;; *) refuse "nvidia-smi names no card: $CUDA_VISIBLE_DEVICES" ;; esac
[ "$(ask memory.free)" -ge 12288 ] || refuse "the first card has less than 12 GiB free; stop what uses it"
export CUDA_VISIBLE_DEVICES PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1
mkdir -p "$results"
results=$(cd "$results" && pwd)

# A part prints a line for each check: VERDICT PART CHECK: WHAT WAS SEEN
run() {
    case $1 in
    managed) set -- "$1" sh "$here/cap.sh" "$results" managed ;;
    programs | full | suspend | loads) set -- "$1" python3 "$here/$1.py" "$results" ;;
    *) set -- "$1" sh "$here/$1.sh" "$results" ;;
    esac
    part=$1
    shift
    timeout --kill-after=3 290 "$@" </dev/null && return
    case $? in
    124 | 137) echo "FAIL $part end: it took more than five minutes" ;;
    127) echo "MISSING $part start: there is no $1" ;;
    *) echo "FAIL $part end: it stopped with an error" ;;
    esac
}
for part in $parts; do run "$part" | tee "$results/$part.txt"; done

# The parts of earlier runs into the same folder stay in the file.
cd "$results"
{
    echo "CARD $(ask name), driver $(ask driver_version)"
    for part in $usual managed; do [ ! -f "$part.txt" ] || cat "$part.txt"; done
} >results.txt
echo "The results are in $results/results.txt"
any() { for part in $parts; do cat "$part.txt"; done | grep -q "^$1 "; }
if any FAIL; then exit 1; elif any MISSING; then exit 3; fi
