"""The smallest plain PyTorch loop, for tests of planning that care nothing for the model."""

import copy
import json

import torch

import d3ds

VOCABULARY = 11


def numbered(count, first=0):
    """Samples that know their own number."""
    tokens = torch.randint(VOCABULARY, (count, 5), generator=torch.Generator().manual_seed(first))
    return [{"input_ids": row, "number": first + n} for n, row in enumerate(tokens)]


def sample_losses(model, batch):
    ids = batch["input_ids"]
    logits = model(ids[:, :-1]).transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, ids[:, 1:], reduction="none").mean(dim=1)


def mean_loss(model, batch):
    return sample_losses(model, batch).mean()


class Loop:
    """A bigram model, in batches of 4."""

    def __init__(self, dataset, **keywords):
        torch.manual_seed(0)
        self.model = torch.nn.Embedding(VOCABULARY, VOCABULARY)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        defaults = {"batch_size": 4, "loss_fn": mean_loss, "sample_loss_fn": sample_losses}
        self.scheduler = d3ds.attach(
            self.model, dataset, optimizer=self.optimizer, **defaults | keywords
        )

    def step(self, batches):
        """Returns the numbers of the samples."""
        for batch in batches:
            (mean_loss(self.model, batch) / len(batches)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return [number for batch in batches for number in batch["number"].tolist()]

    def train(self, until=None):
        trained = []
        for batches in self.scheduler.by_step():
            trained.append(self.step(batches))
            if self.scheduler.step == until:
                break
        return trained

    def save(self):
        states = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))
        return *states, json.dumps(self.scheduler.state_dict())

    def load(self, saved):
        self.model.load_state_dict(saved[0])
        self.optimizer.load_state_dict(copy.deepcopy(saved[1]))
        self.scheduler.load_state_dict(json.loads(saved[2]))
        return self
