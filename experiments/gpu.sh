# The one thing to run when a GPU is at hand. docs/gpu.md says what each part shows.
# Run it from the checkout, with the environment active. It needs no network.
#
# Usage: sh experiments/gpu.sh FOLDER [PART]... [--quick] [OPTION]...
#   PART     1 tests, 2 the sketch kernel, 3 the 1.1B Llama, 4 a comparison. Default: all.
#   --quick  Toy sizes, which also run on a CPU.
#   OPTION   Goes to parts 2 and 3, as in --set train.micro_batch_size=1.
# TEXT is a folder of *.train.jsonl and *.valid.jsonl. Default: ../shared/data/pretrain.
set -eu
folder=${1:?give a folder for the results}
shift
parts=
while [ $# -gt 0 ]; do
    case $1 in [1-4]) parts="$parts $1" && shift ;; *) break ;; esac
done
quick=
for option; do
    if [ "$option" = --quick ]; then quick=1; fi
done
if [ -z "$quick" ] && ! python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "error: torch sees no GPU. Add --quick for toy sizes on the CPU." >&2
    exit 1
fi
export HF_HUB_OFFLINE=1
mkdir -p "$folder"

text=${TEXT:-../shared/data/pretrain}
if [ -z "${TEXT:-}" ] && [ ! -d "$text" ]; then
    echo "$text is absent, so the demo's text stands in for it" >&2
    text=$folder/text
    python -c 'import pathlib, sys; from d3ds.data.demo_text import write_demo_text
write_demo_text(pathlib.Path(sys.argv[1]))' "$text"
fi

# Ends a part before its 8 minutes are over.
limited() { timeout --foreground --kill-after=20 450 "$@"; }

part_1() {
    # Each kill costs a new launch, so the toy size has one.
    limited python -m pytest tests/device/this_machine.py --junitxml "$folder/tests.xml" \
        ${quick:+-k "not kill or zero3"}
}

part_2() {
    limited d3ds bench sketch --json "$folder/sketch.json" "$@"
}

part_3() {
    limited python -m experiments.throughput "$folder/throughput.json" \
        --set "data.train=$text/*.train.jsonl" --set train.batch_size=16 --set schedule.window=30 \
        ${quick:+--set data.seq_len=16 --set train.batch_size=4 --set schedule.window=3} "$@"
}

part_4() {
    if [ -n "$quick" ]; then
        set -- --seeds 2 --longer none --set data.tokenizer=bytes --set data.seq_len=16 \
            --set train.steps=3 --set train.decay_steps=1 --set train.eval_samples=4 \
            --set train.batch_size=4 --set train.micro_batch_size=4
    else
        # 11M parameters and 4.9M tokens, so that the longest baseline stays within one epoch.
        python experiments/tokenizer.py "$text" "$folder/tokenizer"
        set -- --seeds 3 --set "data.tokenizer=$folder/tokenizer" --set data.seq_len=256 \
            --set train.steps=300 --set train.decay_steps=100 --set train.lr=2e-3 \
            --set model.settings.hidden_size=384 --set model.settings.intermediate_size=1024 \
            --set model.settings.num_hidden_layers=6 --set model.settings.num_attention_heads=6
    fi
    limited d3ds compare configs/compare/scratch.yaml --ranks 1 --policies shuffle,balance,d3 \
        --set "data.train=$text/*.train.jsonl" --set "data.valid=$text/*.valid.jsonl" \
        --set "output=$folder/compare" "$@"
}

failed=
for part in ${parts:-1 2 3 4}; do
    echo "== part $part"
    started=$(date +%s)
    "part_$part" "$@" || failed="$failed $part"
    echo "== part $part took $(($(date +%s) - started)) s"
done
if [ -n "$failed" ]; then
    echo "error: these parts failed or ran out of time:$failed" >&2
    exit 1
fi
