"""A trainer that knows nothing of d3ds, and follows an exported order.

d3ds export runs/demo --tokens runs/ordered
python examples/any_trainer.py runs/ordered.bin SEQ_LEN BATCH_SIZE
"""

import sys

import numpy as np
import torch

path, seq_len, batch_size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
steps = np.memmap(path, np.uint16, "r").reshape(-1, batch_size, seq_len)  # int32 above 65,536 ids
model = torch.nn.Embedding(int(steps.max()) + 1, int(steps.max()) + 1)  # a table of bigrams
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
for step in steps:
    tokens = torch.from_numpy(step.astype(np.int64))
    loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"step {len(steps)}: loss {loss.item():.3f}")
