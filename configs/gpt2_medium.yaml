# GPT-2 Medium, 355M parameters, one of the paper's two sizes.
# Supply JSONL files with a "text" field at the paths below, or --set data.train and data.valid.
model:
  architecture: gpt2
  settings: {n_embd: 1024, n_layer: 24, n_head: 16, n_positions: 1024}
  partitioned: true
data:
  tokenizer: openai-community/gpt2
  seq_len: 1024
  train: [../shared/data/pretrain/*.train.jsonl]
  valid: [../shared/data/pretrain/*.valid.jsonl]
train: {steps: 20000, batch_size: 512, micro_batch_size: 8, lr: 3e-4, eval_every: 600, checkpoint_every: 600}
deepspeed: zero3
schedule: {policy: d3, window: 60, sketch_dim: 3500, keep_sketches: 1000}
output: runs/gpt2-medium
