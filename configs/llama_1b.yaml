# A Llama of 1.1B parameters, one of the paper's two sizes. It takes any tokenizer of up to
# 32,000 tokens.
# Supply JSONL files with a "text" field at the paths below, or --set data.train and data.valid.
model:
  architecture: llama
  settings:
    vocab_size: 32000
    hidden_size: 2048
    intermediate_size: 5632
    num_hidden_layers: 22
    num_attention_heads: 32
    num_key_value_heads: 4
  partitioned: true
data:
  tokenizer: bytes
  seq_len: 2048
  train: [../shared/data/pretrain/*.train.jsonl]
  valid: [../shared/data/pretrain/*.valid.jsonl]
train: {steps: 20000, batch_size: 1024, micro_batch_size: 4, lr: 4e-4, eval_every: 600, checkpoint_every: 600}
deepspeed: zero3
schedule: {policy: d3, window: 60, sketch_dim: 3500, keep_sketches: 1000}
output: runs/llama-1b
