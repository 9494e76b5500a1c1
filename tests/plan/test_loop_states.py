"""Any mix of iterating, breaking, saving, loading and changing the policy."""

import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from d3ds.order.shuffle import shuffled_batches
from d3ds.store.contents import ledger
from tests.support.loops import Loop, numbered
from tests.support.runs import snapshot

SIZE, STEPS = 22, 30
POLICIES = ["shuffle", "balance", "reshuffle", "gradient_norm", ["balance", "d3"]]


class Training(RuleBasedStateMachine):
    """The model of the scheduler is a plain list of the batches that were trained."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.store, self.policy = Path(self.folder.name, "store"), "shuffle"
        self.loop = self.attach()
        self.trained, self.pending, self.saved = [], [], None
        self.futures = {}
        """By policy and past: the batch that came next."""

    def attach(self):
        keywords = {"window": 3, "sketch_dim": 16, "micro_batch_size": 2, "steps": STEPS}
        return Loop(numbered(SIZE), store=self.store, policy=self.policy, **keywords)

    @rule(micro_batches=st.integers(1, 9))
    def iterate_and_break(self, micro_batches):
        for number, batch in enumerate(self.loop.scheduler, 1):
            self.pending.append(batch)
            if len(self.pending) == 2:
                self.trained.append(self.loop.step(self.pending))
                self.pending = []
                self.check_step()
            if number == micro_batches:
                break
        assert [entry["samples"] for entry in ledger(self.store)] == self.trained
        assert len(self.loop.scheduler) == 2 * (STEPS - len(self.trained)) - len(self.pending)

    def check_step(self):
        before = snapshot(self.store)
        assert self.loop.scheduler.step == len(self.trained)
        assert snapshot(self.store) == before  # reading `step` writes nothing
        ids = [number for batch in self.trained for number in batch]
        drawn = shuffled_batches(SIZE, 4, STEPS, seed=0).ravel().tolist()
        for start in range(0, len(ids), SIZE):
            epoch = ids[start : start + SIZE]
            assert len(set(epoch)) == len(epoch)
        position = self.loop.scheduler._planner.position
        if len(self.trained) == position.window.end:
            assert sorted(ids) == sorted(drawn[: len(ids)])
        if self.saved and self.saved[2] == self.policy:
            key = (self.saved[0][2], str(self.policy), str(self.trained[:-1]))
            assert self.futures.setdefault(key, self.trained[-1]) == self.trained[-1]

    @precondition(lambda self: not self.pending)
    @rule()
    def save(self):
        self.saved = self.loop.save(), list(self.trained), self.policy

    @precondition(lambda self: self.saved)
    @rule(policy=st.none() | st.sampled_from(POLICIES), is_new_process=st.booleans())
    def load(self, policy, is_new_process):
        if policy or is_new_process:
            self.loop.scheduler._planner.close()  # as the end of its process would
            self.policy = policy or self.policy
            self.loop = self.attach()
        self.loop.load(self.saved[0])
        self.trained, self.pending = list(self.saved[1]), []
        self.saved = (*self.saved[:2], self.policy)
        assert self.loop.scheduler.step == len(self.trained)

    def teardown(self):
        self.folder.cleanup()


Training.TestCase.settings = settings(max_examples=25, stateful_step_count=14)
TestTraining = Training.TestCase
