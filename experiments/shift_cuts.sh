# Six epochs of 180 kB of text, with the same cuts in each and with new ones; see docs/results.md.
# Usage: sh experiments/shift_cuts.sh DATA    DATA is a folder of SOURCE.{train,valid}.jsonl.
set -euf
data=$1 text=runs/shift-cuts/text.jsonl

mkdir -p runs/shift-cuts
[ -d runs/bpe-1024 ] || python experiments/tokenizer.py "$data" runs/bpe-1024
head -c 180000 "$data/science.train.jsonl" | sed '$d' >$text
d3ds compare configs/compare/context_ramp.yaml --ranks 1 --seeds 4 --tune-lr --longer none \
    --policies shuffle,shuffle:data.shift_cuts=true --set data.shift_cuts=false \
    --set data.train=$text --set "data.valid=$data/science.valid.jsonl" --set data.seq_len=64 \
    --set train.steps=null --set train.epochs=6 --set train.batch_size=16 \
    --set train.micro_batch_size=16 --set train.eval_samples=256 --set output=runs/shift-cuts/compare
