"""Measurements of a window. Each rank sketches its shards, and only the sketches are summed."""

from collections.abc import Callable, Sequence

from d3ds.config.section import unknown_key_hint
from d3ds.errors import D3dsError
from d3ds.measure import curvature, gradients, hutchinson, losses, trained
from d3ds.window import Measurement

NAMED: dict[str, Callable[[], Measurement]] = {
    "loss": losses.BatchLosses,
    "sample_loss": losses.SampleLosses,
    "gradient": gradients.Gradients,
    "gradient_squared": gradients.Gradients,
    "group_gradient": gradients.GroupGradients,
    "candidate_gradient": lambda: gradients.GroupGradients(1, "candidate_gradient"),
    "target_gradient": gradients.TargetGradient,
    "second_moment": gradients.SecondMoment,
    "curvature": hutchinson.Hutchinson,
    "bend": curvature.Secant,
    "loss_change": curvature.Lookahead,
    "hessian_product": curvature.Commutator,
    "source_gradient": trained.SourceGradients,
    "trained_gradient": trained.TrainedGradients,
}
"""The measurements that a policy can list in `needs`, by the name of an array that they give."""


def resolve(needs: Sequence[str | Measurement], policy: str) -> list[Measurement]:
    """Turn needs into measurements, dropping any whose arrays another one also gives."""
    found: list[Measurement] = []
    for need in needs:
        if isinstance(need, str) and need not in NAMED:
            hint = unknown_key_hint(need, ["tokens", *NAMED])
            raise D3dsError(f"{policy}: needs: there is no measurement '{need}'; {hint}")
        measurement = NAMED[need]() if isinstance(need, str) else need
        if not (isinstance(measurement, Measurement) and measurement.arrays):
            raise D3dsError(
                f"{policy}: needs: {need!r} should be a name, or an object of a subclass of "
                "d3ds.Measurement that lists its arrays"
            )
        found.append(measurement)
    kept: list[Measurement] = []
    for measurement in sorted(found, key=lambda m: -len(m.arrays)):
        if not any(measurement.arrays.keys() <= other.arrays.keys() for other in kept):
            kept.append(measurement)
    return sorted(kept, key=found.index)
