#!/bin/sh
# studies.sh experts|granularity|balancing|scope FOLDER [OPTION...]
# Runs a study of docs/studies.md from the repository's root, and goes on with one that was stopped. The options
# go to `moerig sweep`. FOLDER/STUDY gets the sweep, its table.txt and its figures/. FOLDER/corpus is made if it
# is absent, by a Python that has numpy and tokenizers. MOERIG and PYTHON name other programs than the usual.
set -eu

usage() {
    sed -n '2,5s/^# //p' "$0" >&2
    exit 2
}

[ $# -ge 2 ] || usage
study=$1 corpus=$2/corpus out=$2/$1 moerig=${MOERIG:-build/moerig}
shift 2

case $study in
experts)
    set -- --match active --vary experts=1,4,8,16,32,64 "$@" ;;
granularity) # the scale keeps the weight of each hidden unit, which renormalising over more experts would lower
    set -- --match active --vary experts+top-k+routed-scale=16+2+1,32+4+2,64+8+4,128+16+8 "$@" ;;
balancing)
    set -- --experts 32 --steps 1500 --vary balance-loss+bias-rate=0+0,0.01+0,0+0.001 "$@" ;;
scope) # a step's scope does not depend on the micro-batch, so it takes the fastest
    set -- --experts 32 --steps 1500 --vary balance-scope+micro-batch=micro-batch+2,micro-batch+64,step+64 "$@" ;;
*) usage ;;
esac

[ -d "$corpus" ] || "${PYTHON:-python3}" -m tests.speed.make_corpus "$corpus" >&2
table=$("$moerig" sweep --config docs/studies/model.ini --data "$corpus/train.bin" --val-data "$corpus/val.bin" \
    --out "$out" --ranks 1 --seeds 2 --no-checkpoint "$@")
printf '%s\n' "$table" | tee "$out/table.txt"
"$moerig" report "$out" --figures "$out/figures"
