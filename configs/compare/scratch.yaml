# From scratch, with 0.24M parameters. experiments/tokenizer.py makes the tokenizer.
# The rate and the clipping are tuned for the shuffle; docs/results.md has the losses.
# Supply JSONL files with a "text" field at the paths below, or --set data.train and data.valid.
model:
  architecture: llama
  settings: {hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 4, intermediate_size: 192}
data:
  tokenizer: runs/bpe-1024
  seq_len: 64
  train: ../shared/data/pretrain/*.train.jsonl
  valid: ../shared/data/pretrain/*.valid.jsonl
train:
  steps: 480
  batch_size: 64
  micro_batch_size: 64
  lr: 8e-3
  clip: 0.3
  lr_schedule: wsd
  decay_steps: 160
  min_lr_ratio: 0
  eval_samples: 256
  log_every: 1000
deepspeed: zero0
output: runs/compare-scratch
