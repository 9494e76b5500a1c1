"""Compares d3ds with plain autograd on one sample at a time, for one architecture.

The reference is transformers' own model with eager attention, and PyTorch's cross-entropy.
"""

from functools import cached_property
from unittest.mock import patch

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from d3ds.backends.choose import backend_for
from d3ds.config.loading import load_config
from d3ds.data.samples.sample import IGNORED, Sample
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from d3ds.job.layout import loader_for
from d3ds.model.build import build_model
from d3ds.model.loss import language_loss
from d3ds.model.parameters import Choices
from d3ds.model.saving import save_model
from tests.support.runs import write_chats, write_config
from tests.support.tiny_models import save_tiny_model

LENGTHS = (37, 11, 23, 6)  # on both sides of the tiny models' windows (8) and thresholds (16)
WITHOUT_TOKEN_ROWS = ("blt", "dory", "ergo", "inkling_text", "inkling2_text", "inkling2_loop_text")
_PRODUCTS = ("Mm", "Bmm", "Addmm", "Baddbmm", "GroupedMm")
_VIEWS = ("T", "Transpose", "Permute", "View", "UnsafeView", "Reshape", "Expand", "Select", "Slice")
_VIEWS += ("Unsqueeze", "Squeeze", "Index", "ToCopy", "Clone", "Split", "Alias", "Unbind")


def pack(samples):
    return Sample(
        np.concatenate([sample.input_ids for sample in samples]),
        np.concatenate([sample.labels for sample in samples]),
        np.concatenate([np.arange(len(sample.input_ids)) for sample in samples]),
    )


def plain(folder):
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")


def logits_of(network, sample):
    return network(input_ids=torch.from_numpy(sample.input_ids)[None], use_cache=False).logits[0]


def mean_loss(network, samples):
    logits = torch.cat([logits_of(network, sample)[:-1] for sample in samples])
    labels = np.concatenate([sample.labels[1:] for sample in samples])
    return torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))


def loss_and_gradients(network, loss):
    network.zero_grad()
    loss.backward()
    return loss.item(), {n: p.grad for n, p in network.named_parameters() if p.grad is not None}


def assert_same(found, wanted):
    assert abs(found[0] - wanted[0]) < 1e-5 * wanted[0], f"loss {found[0]}, not {wanted[0]}"
    whole = torch.stack([gradient.norm() for gradient in wanted[1].values()]).norm()
    for name in found[1] | wanted[1]:
        one, other = (each[1].get(name, torch.zeros(())) for each in (found, wanted))
        error = (one - other).norm()
        assert error <= 1e-3 * other.norm() + 1e-6 * whole, f"{name}: {error / other.norm():.2%}"


def uses_of(network, loss):
    """By parameter, the operations that take it in the graph of `loss`, looking past views."""
    takers, waiting = {}, [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        for place, (source, _) in enumerate(node.next_functions):
            if source is not None:
                waiting += [source] * (source not in takers)
                takers.setdefault(source, []).append((node, place))

    def operations(source):
        for node, place in takers.get(source, ()):
            name = node.name().split("Backward")[0]
            is_bias = (name, place) in [("Addmm", 0), ("Baddbmm", 0), ("Convolution", 2)]
            yield from operations(node) if name in _VIEWS else ["Add" if is_bias else name]

    names = {parameter: name for name, parameter in network.named_parameters()}
    leaves = (node for node in takers if getattr(node, "variable", None) in names)
    return {names[node.variable]: set(operations(node)) for node in leaves}


class Sweep:
    """Each check passes, fails an assertion, or raises the D3dsError of `d3ds check`."""

    CHECKS = ("layout", "prefixes", "packing", "checkpointing", "lora", "groups", "export")

    def __init__(self, kind, folder):
        self.kind, self.folder, self.base = kind, folder, folder / "base"
        save_tiny_model(kind, self.base)
        data = {"train": [write_chats(folder / "chats.jsonl", 12)], "valid": [], "seq_len": 96}
        model, data = {"name": str(self.base)}, data | {"tokenizer": "bytes"}
        self.config = write_config(folder, model=model, data=data, schedule={"policy": "shuffle"})
        rows = [3 + np.random.default_rng(length).permutation(250)[:length] for length in LENGTHS]
        self.samples = [Sample(r, np.where(np.arange(len(r)) < 2, IGNORED, r)) for r in rows]

    def refusals(self):
        """Runs every check. Returns the messages of those that d3ds refuses, by check."""
        refused = {}
        for check in self.CHECKS:
            try:
                getattr(self, check)()
            except D3dsError as error:
                refused[check] = str(error)
                if check == "layout":  # which is plain training
                    break
        return refused

    def checked(self, *settings):
        job = Job(load_config(self.config, settings), ranks=1)
        job.check()
        return job

    @cached_property
    def job(self):
        return self.checked()

    @cached_property
    def wanted(self):
        reference = plain(self.base).train()
        return loss_and_gradients(reference, mean_loss(reference, self.samples))

    def step(self, job, samples, network=None):
        """The loss and gradients of `samples` as one step, under the default layout."""
        network = network or build_model(job.config.model, job.architecture)
        optimizer = torch.optim.SGD([p for p in network.parameters() if p.requires_grad], lr=0)
        backend = backend_for(network, optimizer, len(samples), len(samples))
        parts = loader_for(backend, job, samples).load(np.arange(len(samples)))
        with patch("d3ds.loading.head.FEWEST_TOKENS", 0):  # so that a tiny head is tiled too
            loss = sum(part.share * language_loss(network, part.inputs) for part in parts)
        return loss_and_gradients(network, loss)

    def layout(self):
        assert_same(self.step(self.job, self.samples), self.wanted)

    def prefixes(self):
        stem, *tails = (sample.input_ids for sample in self.samples)
        rows = [stem, *map(np.append, (stem[:20], stem[:30], stem[:2]), tails)]
        samples = [Sample(row, np.where(np.arange(len(row)) < 2, IGNORED, row)) for row in rows]
        reference = plain(self.base).train()
        wanted = loss_and_gradients(reference, mean_loss(reference, samples))
        assert_same(self.step(self.job, samples), wanted)

    def packing(self):
        packed = [pack(self.samples[1::-1]), pack(self.samples[2:])]
        job = self.checked("data.packing=true")
        assert_same(self.step(job, packed), self.wanted)
        network = build_model(job.config.model, job.architecture)
        padded = language_loss(network, job.collate(packed))
        assert_same(loss_and_gradients(network, padded), self.wanted)

    def checkpointing(self):
        job = self.checked("model.activation_checkpointing=true")
        assert_same(self.step(job, self.samples), self.wanted)

    def lora(self):
        """Its export, which has the adapters merged, must give what the adapters give."""
        job = self.checked("model.lora={}")
        torch.manual_seed(0)
        rows = [] if self.kind in WITHOUT_TOKEN_ROWS else [int(self.samples[0].input_ids[5]), 256]
        network = build_model(job.config.model, job.architecture, token_rows=rows)
        mean_loss(network, self.samples[:1]).backward()
        for parameter in (p for p in network.parameters() if p.grad is not None):
            parameter.data += 0.05 * torch.randn_like(parameter)
        wanted = loss_and_gradients(network, mean_loss(network, self.samples))
        assert_same(self.step(job, self.samples, network), wanted)
        self.assert_exported(job, network, rows, self.folder / "merged")

    def groups(self):
        """Muon may take only factors of products, and decay only those, tables and filters."""
        network = plain(self.base)
        uses = uses_of(network, mean_loss(network, self.samples[:1]))
        choices = Choices.of(network, uses_muon=True, token_rows=[])
        decayed = set(choices.groups(network)[0]["params"])
        linear = {m.weight for m in network.modules() if type(m) is torch.nn.Linear}
        for name, parameter in network.named_parameters():
            own = uses.get(name, set())
            is_matrix = parameter.ndim > 1 and bool(own & set(_PRODUCTS))
            has_muon = parameter.ndim > 1 and name not in choices.not_for_muon
            if "Embedding" in own or (parameter in linear and own):
                assert parameter in decayed, f"{name} is not decayed"
                assert has_muon, f"{name} is kept from Muon"  # the engine excepts the tables
            elif own:
                is_filter = "Convolution" in own or name.endswith("sconv.static_weight")
                assert (parameter in decayed) == (is_matrix or is_filter), f"decay: {name} {own}"
                assert has_muon == is_matrix, f"Muon: {name} {own}"
            elif "vision" in name or "audio" in name:
                assert parameter not in decayed, f"{name} gets no gradient, and is decayed"

    def export(self):
        network = build_model(self.job.config.model, self.job.architecture)
        for parameter in network.parameters():
            parameter.data *= 1.1
        self.assert_exported(self.job, network, [], self.folder / "model")
        saved, base = (
            load_file(f / "model.safetensors") for f in (self.folder / "model", self.base)
        )
        assert sum(map(torch.numel, saved.values())) >= sum(map(torch.numel, base.values()))

    def assert_exported(self, job, network, token_rows, folder):
        is_tied = getattr(job.architecture, "tie_word_embeddings", False)
        with torch.no_grad():
            wanted = logits_of(network.eval(), self.samples[0])
            model, weights = job.config.model, network.state_dict()
            save_model(folder, model, job.architecture, job.tokenizer, weights, token_rows)
            found = logits_of(plain(folder), self.samples[0])
        saved = transformers.AutoConfig.from_pretrained(folder)
        assert getattr(saved, "tie_word_embeddings", False) == is_tied
        error = (found - wanted).norm() / wanted.norm()
        assert error < 1e-4, f"the export's logits differ by {error:.2%}"
