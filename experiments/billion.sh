# Takes the 1.1B Llama through one short window of D3 under ZeRO-3, on a CPU, and checks its store.
# Usage: sh experiments/billion.sh FOLDER    TEXT is as in gpu.sh.
set -eu
folder=${1:?give a folder for the results}
mkdir -p "$folder"
# SGD keeps no state, and bf16 master weights and small sub-groups spare the copies in fp32.
cat >"$folder/deepspeed.json" <<'JSON'
{
  "zero_optimization": {
    "stage": 3,
    "sub_group_size": 5e7,
    "reduce_bucket_size": 7e7,
    "stage3_max_live_parameters": 1e8,
    "stage3_max_reuse_distance": 1e8
  },
  "bf16": {"enabled": true, "bf16_master_weights_and_grads": true, "bf16_optimizer_states": true},
  "zero_allow_untested_optimizer": true,
  "optimizer": {"type": "SGD", "params": {"lr": "auto"}}
}
JSON
DS_ACCELERATOR=cpu python -m experiments.throughput "$folder/billion.json" --policies d3 --no-warm-up \
    --set "deepspeed=$folder/deepspeed.json" --set train.precision=bf16 \
    --set "data.train=${TEXT:-../shared/data/pretrain}/*.train.jsonl" --set data.seq_len=8 \
    --set train.batch_size=1 --set train.micro_batch_size=1 --set schedule.window=3
d3ds store verify "$folder/billion-d3.zarr"
