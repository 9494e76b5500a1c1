# From scratch, on equal parts of text and of a copying task that experiments/context_ramp.sh writes.
# LFM2's convolution lets one attention layer learn to copy, long before a Llama of this size does.
# The rate is tuned for the shuffle; docs/context_ramp.md has the losses.
# Supply JSONL files with a "text" field at the paths below, or --set data.train and data.valid.
model:
  architecture: lfm2
  settings:
    hidden_size: 64
    num_hidden_layers: 2
    layer_types: [conv, full_attention]
    num_attention_heads: 2
    num_key_value_heads: 2
    intermediate_size: 128
    block_auto_adjust_ff_dim: false
    tie_word_embeddings: true
    initializer_range: 0.08
data:
  tokenizer: runs/bpe-1024
  seq_len: 512
  train:
    - {path: ../shared/data/pretrain/*.train.jsonl, weight: 1}
    - {path: runs/context-ramp/copy.jsonl, name: copy, weight: 1}
  valid: ../shared/data/pretrain/*.valid.jsonl
train:
  steps: 1500
  batch_size: 4
  lr: 4e-3
  lr_schedule: wsd
  warmup_steps: 75
  decay_steps: 500
  min_lr_ratio: 0
  eval_samples: 12
  checkpoint_every: 10000
  log_every: 10000
deepspeed: zero0
output: runs/compare-context-ramp-copy
