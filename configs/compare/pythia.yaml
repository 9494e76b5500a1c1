# A published pretrained model goes on training.
# Supply JSONL files with a "text" field at the paths below, or --set data.train and data.valid.
model: {name: EleutherAI/pythia-14m}
data:
  seq_len: 64
  train: ../shared/data/pretrain/*.train.jsonl
  valid: ../shared/data/pretrain/*.valid.jsonl
train:
  steps: 120
  batch_size: 8
  lr: 1e-4
  warmup_steps: 10
  lr_schedule: wsd
  decay_steps: 40
  min_lr_ratio: 0
  eval_samples: 48
  log_every: 1000
deepspeed: zero0
output: runs/compare-pythia
