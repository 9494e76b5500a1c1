# A tiny Llama from scratch, scheduled by D3 at the paper's L = 60 and k = 3500.
# Paths are relative to where the command runs.
# Supply JSONL files with a "text" field at the paths below, or --set data.train and data.valid.
model:
  architecture: llama
  settings: {hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 4, intermediate_size: 256}
data:
  tokenizer: bytes
  seq_len: 128
  train: [../shared/data/pretrain/*.train.jsonl]
  valid: [../shared/data/pretrain/*.valid.jsonl]
train: {steps: 600, batch_size: 32, lr: 3e-3, checkpoint_every: 100, eval_every: 200, eval_samples: 256}
deepspeed: zero3
schedule: {policy: d3, solver: rsr, window: 60, sketch_dim: 3500}
output: runs/pretrain
