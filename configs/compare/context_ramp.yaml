# From scratch, with 0.15M parameters. experiments/tokenizer.py makes the tokenizer.
# The rate is tuned for the shuffle; docs/context_ramp.md has the losses.
# Supply JSONL files with a "text" field at the paths below, or --set data.train and data.valid.
model:
  architecture: llama
  settings:
    hidden_size: 64
    num_hidden_layers: 2
    num_attention_heads: 2
    intermediate_size: 128
    tie_word_embeddings: true
    initializer_range: 0.08
data:
  tokenizer: runs/bpe-1024
  seq_len: 512
  train: ../shared/data/pretrain/*.train.jsonl
  valid: ../shared/data/pretrain/*.valid.jsonl
train:
  steps: 320
  batch_size: 4
  lr: 4.5e-3
  lr_schedule: wsd
  warmup_steps: 16
  decay_steps: 107
  min_lr_ratio: 0
  eval_samples: 12
  checkpoint_every: 10000
  log_every: 10000
deepspeed: zero0
output: runs/compare-context-ramp
