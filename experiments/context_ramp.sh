# The comparisons in docs/context_ramp.md. Run it from the checkout, with the environment active.
# Usage: sh experiments/context_ramp.sh DATA SETTING...    Each resumes, and ends with its tables.
# DATA is a folder of SOURCE.train.jsonl and SOURCE.valid.jsonl.
# The settings are 512x4, 512x16, 2048x1, 2048x4 and copy. Their rates were chosen on seed 100.
set -euf
data=$1 files=runs/context-ramp
shift
ramp=train.context_ramp={}

mkdir -p $files
[ -d runs/bpe-1024 ] || python experiments/tokenizer.py "$data" runs/bpe-1024
# Time the runs in CPU seconds, over all threads, so that other work on the machine does not count.
echo 'import time; time.perf_counter = time.process_time' >$files/sitecustomize.py
export PYTHONPATH="$PWD/$files${PYTHONPATH:+:$PYTHONPATH}" OMP_NUM_THREADS=1

compare() { # CONFIG POLICIES OPTION...
    config=configs/compare/$1.yaml policies=$2
    shift 2
    d3ds compare "$config" --ranks 1 --seeds 4 --longer 0.5 --policies "$policies" \
        --set "data.valid=$data/*.valid.jsonl" --set "output=$files/$setting" "$@"
    python experiments/context_ramp.py measure "$data" "$files/$setting"
}

on_text() { # SEQ_LEN BATCH STEPS RATE POLICIES OPTION...
    shape="--set data.seq_len=$1 --set train.batch_size=$2 --set train.micro_batch_size=$2"
    shape="$shape --set train.eval_samples=$((6144 / $1)) --set train.steps=$3 --set train.lr=$4"
    shape="$shape --set train.warmup_steps=$(($3 / 20)) --set train.decay_steps=$((($3 + 1) / 3))"
    shift 4
    compare context_ramp "$@" $shape --set "data.train=$data/*.train.jsonl"
}

for setting in "$@"; do
    case $setting in
    512x4)
        on_text 512 4 320 4.5e-3 \
            shuffle,balance,shuffle:$ramp,balance:$ramp,balance:$ramp:train.lr=6.75e-3
        ;;
    512x16) on_text 512 16 80 4.5e-3 shuffle,shuffle:$ramp,balance:$ramp --longer none ;;
    2048x1) on_text 2048 1 320 4.5e-3 shuffle,shuffle:$ramp,balance:$ramp ;;
    2048x4) on_text 2048 4 80 4.5e-3 shuffle,shuffle:$ramp,balance:$ramp --longer none ;;
    copy)
        python experiments/context_ramp.py copy runs/bpe-1024 $files/copy.jsonl
        text="{path: '$data/*.train.jsonl', weight: 1}"
        short=train.context_ramp.start=16:train.context_ramp.steps=450
        compare context_ramp_copy shuffle,balance,balance:$ramp,balance:$short \
            --set train.micro_batch_size=4 \
            --set "data.train=[$text, {path: $files/copy.jsonl, name: copy, weight: 1}]"
        ;;
    *)
        echo "error: there is no setting '$setting'" >&2
        exit 1
        ;;
    esac
done
