"""The planner with no model: measurements are random numbers of the right shapes."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from d3ds import D3dsError, Plan, Policy
from d3ds.config.schedule import ScheduleConfig
from d3ds.order.shuffle import shuffled_batches
from d3ds.plan.plan_store import PlanStore
from d3ds.plan.planner import Planner
from d3ds.plan.runner import PolicyRunner
from d3ds.plan.schedule import Schedule
from d3ds.plan.team import Team
from d3ds.plan.tokens import TokenReader
from d3ds.policies.registry import BUILT_IN, policy_class
from d3ds.store.contents import damage, ledger
from d3ds.store.reader import Store
from d3ds.window import WindowShape
from tests.support.orders import mixture

DIM = 6


def made_up(measurements, window):
    shape = WindowShape(len(window), window.batch_size, window.samples.shape[1], DIM)
    generator, arrays = np.random.default_rng(window.seed), {}
    for measurement in measurements:
        for name, spec in measurement.arrays.items():
            sizes = [getattr(shape, size) for size in spec.shape]
            if hasattr(measurement, "size"):
                sizes[1] //= measurement.size or shape.drawn
            arrays[name] = generator.random(sizes, np.float32)
    return arrays


def planner_of(size=24, batch=4, store=None, measure=made_up, **settings):
    schedule = Schedule(ScheduleConfig.parse({"sketch_dim": DIM, "window": 3} | settings))
    tokens = TokenReader([[n % 5, n % 7, n % 3] for n in range(size)], None)
    tokens.check(np.arange(size), Team())
    identity = {"batch_size": batch, "seed": 0, "window": schedule.window}
    order = mixture([size], batch, oversample=schedule.oversample)
    runner = PolicyRunner(schedule, tokens, measure)
    store = store and PlanStore(
        store, identity, [], schedule.settings.keep_sketches, runner.stopwatch
    )
    planner = Planner(order, runner, 0, store)
    planner.open()
    return planner


def trained(planner, steps):
    batches = []
    while planner.position.step < steps:
        batches.append(planner.upcoming(steps, 0.1)[0].tolist())
        planner.plan_ahead(steps)
        planner.count_step()
    return batches


class Backwards(Policy):
    def plan(self, window):
        return Plan(order=np.arange(len(window))[::-1])


class Transposed(Policy):
    kind = "group"

    def plan(self, window):
        return Plan(grouping=np.arange(window.samples.size).reshape(-1, len(window)).T)


class LastDrawn(Policy):
    kind = "select"

    def plan(self, window):
        places = np.arange(window.samples.shape[1])[-window.batch_size :]
        return Plan(selection=np.tile(places, (len(window), 1)))


class GivesUp(Policy):
    def plan(self, window):
        window.samples[:] = 0
        return Plan(fallback="it is too hard")


def of_kind(kind, *own):
    names = [name for name in BUILT_IN if policy_class(name).kind == kind and name != "replay"]
    return st.sampled_from([*names, *own])


LISTS = st.tuples(
    st.lists(of_kind("select", LastDrawn), max_size=1),
    st.lists(of_kind("group", Transposed), max_size=2),
    st.lists(of_kind("order", Backwards, GivesUp), max_size=3),
).map(lambda parts: [policy for part in parts for policy in part] or ["shuffle"])


@given(
    LISTS,
    st.integers(1, 5),
    st.integers(12, 40),
    st.booleans(),
    st.sampled_from([None, 0.4]),
    st.sampled_from(["tokens", "gradients"]),
)
def test_every_list_of_policies_conserves_samples(
    tmp_path_factory, policies, window, size, shadow, budget, features
):
    root = tmp_path_factory.mktemp("store")
    settings = {"window": window, "shadow": shadow, "max_overhead": budget, "features": features}
    planner = planner_of(size, store=root, policy=policies, **settings)
    batches, store = trained(planner, 9), Store(root)
    planner.close()
    assert batches == [entry["samples"] for entry in ledger(root)]
    assert not list(damage(store))
    drawn = shuffled_batches(size, 4 * planner.order.oversample, 9, seed=0)
    for commit in map(store.commit, range(len(store.log))):
        rows = drawn[commit.first_step :][: commit.steps]
        found = [store.read(commit, n) for n in ("samples", "left_out") if n in commit.chunks]
        assert sorted(np.concatenate(found, axis=1).flat) == sorted(rows.flat)
        assert found[0].shape == (commit.steps, 4)
    if shadow:
        assert batches == drawn[:, :4].tolist()


def test_each_policy_of_a_list_works_on_the_result_of_the_one_before():
    seen = []

    class Watch(Policy):
        def plan(self, window):
            seen.append(window.samples.tolist())
            return Plan(order=np.roll(np.arange(len(window)), 1))

    kept = shuffled_batches(24, 8, 3, seed=0)[:, 4:]
    expected = kept.reshape(4, 3).T[::-1]
    found = trained(planner_of(policy=[LastDrawn, Transposed, Backwards, Watch]), 3)
    assert seen == [expected.tolist()]
    assert found == expected[[2, 0, 1]].tolist()


def test_an_order_before_d3_is_what_d3_measures_and_orders(tmp_path):
    measured = []

    def measure(measurements, window):
        measured.append(window.samples)
        return made_up(measurements, window)

    found = trained(planner_of(store=tmp_path, measure=measure, policy=[Backwards, "d3"]), 3)
    store = Store(tmp_path)
    assert measured[0].tolist() == shuffled_batches(24, 4, 3, seed=0)[::-1].tolist()
    assert found == measured[0][store.read(store.commit(0), "order")].tolist()


class Counting(Policy):
    """Its order depends on what it remembers."""

    def plan(self, window):
        count = window.memory.get("count", 0) + np.float32(1.1)
        return Plan(np.roll(np.arange(len(window)), int(count)), memory={"count": count})


@pytest.mark.parametrize("policy", [[Counting], [Counting, "d3"], ["d3", Counting]])
def test_memory_outlasts_a_restart_and_the_other_policies(policy):
    whole, first, second = (planner_of(policy=policy) for _ in range(3))
    expected, begun = trained(whole, 12), []
    for _ in range(4):
        begun.append(first.upcoming(12, 0.1)[0].tolist())
        first.count_step()
    second.restore(first.state(), is_amended=False, keeps_later_steps=False)
    assert begun + trained(second, 12) == expected
    assert second.position.window.memory["count"] == whole.position.window.memory["count"] > 4


def test_a_stored_plan_is_reused_only_under_the_same_settings(tmp_path):
    def run(**settings):
        calls = []
        measure = lambda *given: calls.append(None) or made_up(*given)  # noqa: E731
        planner = planner_of(store=tmp_path, measure=measure, policy="d3", **settings)
        trained(planner, 6)
        planner.close()
        return len(calls)

    assert [run(), run(), run(keep_sketches=1), run(solver="row_sum")] == [2, 0, 0, 2]


@pytest.mark.parametrize("allowed", [True, False])
def test_only_a_policy_that_allows_it_is_run_in_another_thread(allowed):
    threads = []

    class Reader(Policy):
        needs, plans_ahead = ("tokens",), allowed

        def plan(self, window):
            threads.append(threading.current_thread() is threading.main_thread())
            return Plan(np.argsort(window.tokens(window.samples[:, 0])[0][::3], kind="stable"))

    trained(planner_of(policy=Reader), 6)
    assert threads == [True, not allowed]


@pytest.mark.parametrize(
    ("kind", "answer", "words"),
    [
        ("order", Plan([0, 0, 1]), "order should have the shape (3,) and hold each of 0 to 2"),
        ("order", Plan([0, 1]), "order should have the shape"),
        ("order", Plan([0.0, 1.0, 2.0]), "order should have the shape"),
        ("order", [0, 1, 2], "should return a d3ds.Plan, not list"),
        ("order", Plan(selection=np.zeros((3, 4), int)), "only a policy with kind = 'select'"),
        ("order", Plan(findings={"../up": 1}), "cannot be named '../up'"),
        ("order", Plan(findings={"samples": 1}), "cannot be named 'samples'"),
        ("order", Plan(memory={"note": "text"}), "'note' should hold numbers"),
        ("group", Plan(grouping=np.ones((3, 4), int)), "grouping should have the shape (3, 4)"),
        ("select", Plan(selection=np.zeros((3, 4), int)), "a row of selection should"),
        ("select", Plan(selection=np.zeros((3, 1), int)), "at least 4 places"),
    ],
)
def test_a_plan_that_would_harm_the_run_is_refused(tmp_path, kind, answer, words):
    policy = type("Faulty", (Policy,), {"kind": kind, "plan": lambda self, window: answer})
    with pytest.raises(D3dsError) as refusal:
        trained(planner_of(store=tmp_path, policy=policy), 3)
    assert words in str(refusal.value)
    assert len(Store(tmp_path).log) == 0


@pytest.mark.parametrize(
    "policies", [["d3", "balance"], ["balance", "high_loss"], ["high_loss", "greats"]], ids=str
)
def test_a_list_in_the_wrong_order_is_refused(policies):
    with pytest.raises(D3dsError, match=r"for example \[high_loss, balance, d3\]"):
        planner_of(policy=policies)
