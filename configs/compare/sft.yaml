# The model of scratch.yaml is fine-tuned on maths problems. Pass it with --from.
# Supply GSM8K's training and test files, or other questions and answers, at the paths below.
model: {architecture: llama}
data:
  tokenizer: runs/bpe-1024
  seq_len: 256
  train: ../shared/data/sft/gsm8k_train.jsonl
  valid: ../shared/data/eval/gsm8k_test.jsonl
train:
  steps: 120
  batch_size: 4
  lr: 2e-3
  warmup_steps: 10
  lr_schedule: wsd
  decay_steps: 40
  min_lr_ratio: 0
  eval_samples: 256
  log_every: 1000
deepspeed: zero0
output: runs/compare-sft
