# What `d3ds demo` runs.
# Supply data.train to train this file yourself. `d3ds demo` sets it to text that it writes.
model:
  architecture: llama
  settings: {hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 4, intermediate_size: 192}
data: {tokenizer: bytes, seq_len: 64, train: demo-text/*.train.jsonl}
train: {steps: 120, batch_size: 16, lr: 5e-3, checkpoint_every: 60, eval_every: 20, eval_samples: 96}
deepspeed: zero3
schedule: {policy: d3, window: 60, sketch_dim: 3500}
output: runs/demo
