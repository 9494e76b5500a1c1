# A part-trained byte-level model of 0.1M parameters goes on: small enough for the exact look-ahead.
# experiments/results.sh trains the checkpoint first, and passes it with --from.
# Supply JSONL files with a "text" field at the paths below, or --set data.train and data.valid.
model:
  architecture: llama
  settings: {hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 4, intermediate_size: 128}
data:
  tokenizer: bytes
  seq_len: 64
  train: ../shared/data/pretrain/*.train.jsonl
  valid: ../shared/data/pretrain/*.valid.jsonl
train:
  steps: 180
  batch_size: 8
  lr: 3e-3
  warmup_steps: 0
  lr_schedule: wsd
  decay_steps: 60
  min_lr_ratio: 0
  eval_samples: 128
  log_every: 1000
deepspeed: zero0
output: runs/compare-continued
