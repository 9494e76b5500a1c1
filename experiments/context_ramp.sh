# The comparisons in docs/context_ramp.md. Run it from the checkout, with the environment active.
# Usage: sh experiments/context_ramp.sh DATA SETTING...    Each resumes, and ends with its tables.
# DATA is a folder of SOURCE.train.jsonl and SOURCE.valid.jsonl.
# The settings are 512x4, recall, 512x16 and 2048x1. Their rates were chosen on seed 100.
set -euf
data=$1 files=runs/context-ramp
shift
ramp=train.context_ramp={}

mkdir -p $files
[ -d runs/bpe-1024 ] || python experiments/tokenizer.py "$data" runs/bpe-1024
# Time the runs in CPU seconds, over all threads, so that other work on the machine does not count.
echo 'import time; time.perf_counter = time.process_time' >$files/sitecustomize.py
export PYTHONPATH="$PWD/$files${PYTHONPATH:+:$PYTHONPATH}" OMP_NUM_THREADS=1

compare() { # SEQ_LEN BATCH STEPS RATE POLICIES OPTION...
    shape="--set data.seq_len=$1 --set train.batch_size=$2 --set train.micro_batch_size=$2"
    shape="$shape --set train.eval_samples=$((6144 / $1)) --set train.steps=$3 --set train.lr=$4"
    shape="$shape --set train.warmup_steps=$(($3 / 20)) --set train.decay_steps=$((($3 + 1) / 3))"
    policies=$5
    shift 5
    d3ds compare configs/compare/context_ramp.yaml --ranks 1 --seeds 4 --longer 0.5 $shape \
        --set "data.train=$data/*.train.jsonl" --set "data.valid=$data/*.valid.jsonl" \
        --set "output=$files/$setting" --policies "$policies" "$@"
    python experiments/context_ramp.py measure "$data" "$files/$setting"
}

for setting in "$@"; do
    case $setting in
    512x4)
        compare 512 4 320 4.5e-3 \
            shuffle,balance,shuffle:$ramp,balance:$ramp,balance:$ramp:train.lr=6.75e-3
        ;;
    recall)
        python experiments/context_ramp.py recall runs/bpe-1024 $files/recall.jsonl
        text="{path: '$data/*.train.jsonl', weight: 3}"
        compare 512 4 800 6.75e-3 shuffle,balance:$ramp \
            --set "data.train=[$text, {path: $files/recall.jsonl, name: recall, weight: 1}]"
        ;;
    512x16) compare 512 16 80 4.5e-3 shuffle,shuffle:$ramp,balance:$ramp --longer none ;;
    2048x1) compare 2048 1 320 4.5e-3 shuffle,shuffle:$ramp,balance:$ramp ;;
    *)
        echo "error: there is no setting '$setting'" >&2
        exit 1
        ;;
    esac
done
