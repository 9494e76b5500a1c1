# Checks and times the Triton kernel, then a 1.1B Llama with and without D3, on one GPU.
# Run it from the checkout, with the environment active. It needs no download.
# Usage: sh experiments/gpu.sh FOLDER [OPTION]...    Options go to both benchmarks.
set -eu
folder=$1
shift
mkdir -p "$folder"
python -c 'import pathlib, sys; from d3ds.data.demo_text import write_demo_text
write_demo_text(pathlib.Path(sys.argv[1]))' "$folder/text"

d3ds bench sketch --json "$folder/sketch.json" "$@"
# 4 rounds of 8 steps of 32,768 tokens, plain and with three estimators: about 250 steps' worth.
d3ds bench step --json "$folder/step.json" --ranks 1 --config configs/llama_1b.yaml \
    --set "data.train=$folder/text/*.train.jsonl" --set 'data.valid=[]' --set data.seq_len=2048 \
    --set train.batch_size=16 --set schedule.window=8 "$@"
