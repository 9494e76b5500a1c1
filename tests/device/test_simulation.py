"""The simulated GPU refuses what a real one would, or the tests that use it prove nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests.support.simulated_gpu import SimulatedGpu, gpu_of_this_rank
from tests.support.simulated_tensors import Refused


@pytest.fixture
def gpu():
    with SimulatedGpu(own=1, count=2).installed() as gpu:
        torch.cuda.set_device(1)
        yield gpu


def test_values_and_gradients_are_real(gpu):
    layer = torch.nn.Linear(3, 1, bias=False).to("cuda")
    layer(torch.arange(3.0).cuda() * torch.tensor(2.0)).sum().backward()
    assert layer.weight.grad.device == layer.weight.data[0, 1:].device == torch.device("cuda:1")
    assert layer.weight.grad.cpu().numpy().tolist() == [[0, 2, 4]]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.ones(3).add_(x),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.stack([x.sum(), torch.zeros(())]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.nn.Linear(3, 1)(x),
        lambda x: x.view(3, 1).numpy(),
        lambda x: x.to("cuda:0"),
        lambda x: torch.zeros(1, device=0),
        lambda x: ThreadPoolExecutor().submit(torch.ones(1).cuda).result(),
    ],
)
def test_it_refuses(gpu, mistake):
    with pytest.raises(Refused):
        mistake(torch.ones(3, device="cuda"))


def test_it_refuses_inside_a_backward_pass(gpu):
    x, on_host = torch.ones(3, device="cuda", requires_grad=True), torch.ones(3)
    x.register_hook(lambda gradient: gradient * on_host)
    with pytest.raises(Refused):
        x.sum().backward()


def test_it_counts_host_reads(gpu):
    x = torch.ones(3, device="cuda")
    x = (x * 2).clone()[:2].to(torch.float64)
    assert not gpu.reads
    x.sum().item(), float(x[0]), bool(x[0]), x.tolist(), x.cpu(), x[x > 0], torch.ones(2).copy_(x)
    assert len(gpu.reads) == 7


def test_it_has_a_generator_of_its_own(gpu):
    on_host, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    torch.nn.functional.dropout(torch.ones(9, device="cuda"))
    assert torch.equal(torch.get_rng_state(), on_host)
    assert not torch.equal(torch.cuda.get_rng_state(), on_device)


def refusals_of_collectives():
    def is_refused(work, *arguments):
        try:
            work(*arguments)
        except Refused:
            return True
        return False

    def gather_from_the_other_device():
        with torch.cuda.device(1 - dist.get_rank()):
            dist.all_gather_object([None, None], 0)

    def reduce_on_another_stream(waits):
        from d3ds.backends.shards import ModelParallelCopies

        weights, copies, stream = (
            torch.ones(1, device="cuda"),
            ModelParallelCopies(),
            torch.cuda.Stream(),
        )
        copies._originals = [(weights, weights.clone())]
        copies.update([], as_before=True)  # d3ds writes
        if waits:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            dist.all_reduce(weights)

    torch.cuda.set_device(gpu_of_this_rank().device)
    return {
        "host tensor": is_refused(dist.all_reduce, torch.ones(1)),
        "device tensor": is_refused(dist.all_reduce, torch.ones(1, device="cuda")),
        "other device": is_refused(gather_from_the_other_device),
        "early": is_refused(reduce_on_another_stream, False),
        "in order": is_refused(reduce_on_another_stream, True),
    }


def test_its_collectives_refuse_what_nccl_would(simulated):
    for refused in simulated.run(refusals_of_collectives):
        assert {name for name in refused if refused[name]} == {
            "host tensor",
            "other device",
            "early",
        }
