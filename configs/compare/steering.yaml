# A part-trained model of 0.24M parameters goes on, with seven sources of text and one of junk.
# experiments/steering.sh makes the files under runs/, and sets data.target and data.valid.
# Supply JSONL files with a "text" field at the paths below, or --set data.train and data.valid.
model:
  architecture: llama
  settings: {hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 4, intermediate_size: 192}
data:
  tokenizer: runs/bpe-1024
  seq_len: 64
  train: [../shared/data/pretrain/*.train.jsonl, runs/steering/junk.jsonl]
  valid: ../shared/data/pretrain/*.valid.jsonl
schedule: {policy: shuffle}
train:
  steps: 240
  batch_size: 16
  micro_batch_size: 16
  lr: 3e-3
  clip: 0.3
  warmup_steps: 10
  lr_schedule: wsd
  decay_steps: 80
  min_lr_ratio: 0
  eval_samples: 384
  log_every: 1000
deepspeed: zero0
output: runs/compare-steering
