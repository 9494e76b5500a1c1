"""Plain PyTorch: one process, and DistributedDataParallel."""

from contextlib import contextmanager
from dataclasses import dataclass, field

from torch.nn.parallel import DistributedDataParallel

from tests.backends.loops import Loop
from tests.backends.tasks import TASKS


class Engine:
    """A way to train a task's model. It is sent to the ranks, so it holds plain values only."""

    task = "awkward"
    precision = "fp32"
    keeps_true_moments = True
    """Whether Adam's state is that of the gradients as they are."""

    def start(self, dropout):
        """A context manager that gives this rank's `Loop`, with the task's first weights."""
        raise NotImplementedError

    def unsplit(self):
        """The ranks (0 for the tests' own process) and the engine to compare with."""
        return 0, OneProcess(self.task)


@dataclass(frozen=True)
class OneProcess(Engine):
    task: str = "awkward"
    micro: int | None = None

    def __str__(self):
        return f"one-process-{self.task}-micro{self.micro}"

    @contextmanager
    def start(self, dropout):
        task = TASKS[self.task]
        model = task.build(dropout)
        yield Loop(self.task, model, task.optimizer(model), micro_batch_size=self.micro)


@dataclass(frozen=True)
class Ddp(Engine):
    options: dict = field(default_factory=dict)
    recompute: bool = False

    def __str__(self):
        return "-".join(["ddp", *self.options])

    @contextmanager
    def start(self, dropout):
        task = TASKS[self.task]
        module = task.build(dropout)
        module.recompute = self.recompute
        model = DistributedDataParallel(module, **self.options)
        yield Loop(self.task, model, task.optimizer(module), micro_batch_size=1)
