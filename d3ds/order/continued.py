"""The order after an amendment: new shares or a new batch size, with each source where it was."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from d3ds.order.mixture import Mixture, MixtureComponent, apportion
from d3ds.order.shuffle import Shuffle, ShuffleRest
from d3ds.run.terms import Terms


@dataclass(frozen=True, kw_only=True)
class Continued(Mixture):
    """A mixture from `first_step` on. Its components are all the sources that the stage has had.

    `listed` is the mixture that the config would give a new run, and says only how many samples
    each step takes of each source. Where that goes by size, the rest of the current epoch goes by
    what each source has `left` of it, so that all of them end it together.
    """

    listed: Mixture
    slots: list[int]
    """For each component of `listed`, its index here."""
    first_step: int
    left: list[int]
    """For each component of `listed`."""

    @property
    def epoch(self) -> int | None:
        return self.listed.epoch

    @property
    def epoch_offset(self) -> int:
        """Added to a draw's number, it gives one that `epoch` divides where an epoch ends."""
        return -sum(self.left) - self.sizes.drawn_before(self.first_step)

    def own_samples(self, steps: int) -> int:
        return self.listed.own_samples(steps) - self.listed.own_samples(self.first_step)

    def counts(self, steps: int) -> list[int]:
        """Since `first_step`."""
        counts = [0] * len(self.components)
        for slot, count in zip(self.slots, self._listed_counts(steps), strict=True):
            counts[slot] = count
        return counts

    def _listed_counts(self, steps: int) -> list[int]:
        if self.epoch is None:
            now, before = self.listed.counts(steps), self.listed.counts(self.first_step)
            return [a - b for a, b in zip(now, before, strict=True)]
        total = self.sizes.drawn_before(steps) - self.sizes.drawn_before(self.first_step)
        this_epoch = min(total, sum(self.left))
        later = apportion(total - this_epoch, [each.size for each in self.listed.components])
        return [a + b for a, b in zip(apportion(this_epoch, self.left), later, strict=True)]


def continued(
    listed: Mixture, terms: Terms, earlier: Mapping[str, tuple[int, Sequence[int]]]
) -> Continued:
    """`listed`, from the places in `terms` on. `earlier` has those that earlier stages reached."""
    by_key = {component.key: component for component in listed.components}
    shuffled = terms.sources[: len(terms.shuffled)]
    shuffle = Shuffle(sum(source.samples for source in shuffled), listed.batch_size, listed.seed)
    components, first_id = [], 0
    for number, source in enumerate(terms.sources):
        ids, rest = range(first_id, first_id + source.samples), None
        if number < len(shuffled):
            rest = ShuffleRest(shuffle, sum(terms.shuffled), ids, terms.shuffled[number])
        component = by_key.get(source.key) or MixtureComponent(source.key, 0, size=0, weight=0)
        drawn = earlier.get(source.key, (0, ()))[0] + source.used
        components.append(
            replace(component, first_id=first_id, drawn=drawn, waiting=source.waiting, rest=rest)
        )
        first_id = ids.stop
    slot_of = {source.key: slot for slot, source in enumerate(terms.sources)}
    slots = [slot_of[key] for key in by_key]
    return Continued(
        components,
        listed.batch_size,
        listed.seed,
        ramp=listed.ramp,
        listed=listed,
        slots=slots,
        first_step=terms.drawn_from,
        left=[terms.sources[slot].left for slot in slots],
    )
