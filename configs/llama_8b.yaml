# Llama 3's 8B model, from fresh weights, with batches of 4M tokens. Not run on a GPU.
# Supply JSONL files with a "text" field at the paths below, or --set data.train and data.valid.
# It takes any tokenizer of up to 128,256 tokens. The micro-batch and the recomputation follow from
# the GPUs, as `d3ds check configs/llama_8b.yaml --ranks 64` shows. For rows of 32k on 256 ranks:
#   --set data.seq_len=32768 --set train.batch_size=128 --set train.context_parallel=2
model:
  architecture: llama
  settings:
    vocab_size: 128256
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    rms_norm_eps: 1e-5
    rope_parameters: {rope_type: default, rope_theta: 500000.0}
  compile: true
data:
  tokenizer: bytes
  seq_len: 8192
  train: [../shared/data/pretrain/*.train.jsonl]
  valid: [../shared/data/pretrain/*.valid.jsonl]
train: {tokens: 160B, batch_size: 512, lr: 3e-4, eval_every: 1000, checkpoint_every: 500}
deepspeed: zero3
output: runs/llama-8b
