"""Sample ids that stay the same while amendments add and remove a user's datasets.

An added source takes the next free ids, and a removed one keeps its range. So the ledger's ids can
differ from the indices of the dict of datasets that a resumed run is given.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from d3ds.data.digest import digest_of, keys_of
from d3ds.errors import D3dsError
from d3ds.loading.checksums import checksums
from d3ds.loading.datasets import Sources, fingerprint


class NumberedSource(NamedTuple):
    """One range of sample ids, and the dataset that it stands for."""

    name: str
    key: str
    """Its fingerprint, a slash, and its number among equal ones."""
    samples: int
    checksum: str | None
    """A hash of all its samples, where they can be read without running a user's code."""


def list_sources(dataset: Any) -> list[NumberedSource]:
    """Describe a map-style dataset, or each of several. Every rank calls this."""
    is_dict = isinstance(dataset, Sources)
    names, parts = (dataset.names, dataset.datasets) if is_dict else (["data"], [dataset])
    keys = keys_of(map(fingerprint, parts))
    return list(map(NumberedSource, names, keys, map(len, parts), checksums(parts)))


def continued(
    recorded: Sequence[NumberedSource], given: Sequence[NumberedSource]
) -> list[NumberedSource]:
    """Number the `given` sources as a checkpoint has, and put new ones at the end."""
    by_key, by_name = {s.key: s for s in given}, {s.name: s for s in given}
    for old in recorded:
        new = by_key.get(old.key) or by_name.get(old.name)
        if new is not None and new[1:] != old[1:]:
            raise D3dsError(
                f"cannot resume from this state: the dataset '{old.name}' has changed. An edit "
                "would shift its samples, so bring it back. To drop samples, list them in "
                "exclude; to add some, make them a source with another name"
            )
    kept = [by_key.pop(old.key, old) for old in recorded]
    return [*kept, *by_key.values()]


def data_identity(dataset: Any, sources: Sequence[NumberedSource]) -> dict[str, Any]:
    """Return what a store records of the meaning of its sample ids."""
    prints = [source.key.rpartition("/")[0] for source in sources]
    ends = np.cumsum([source.samples for source in sources]).tolist()
    is_lone = len(sources) == 1 and not isinstance(dataset, Sources)
    whole = [source.checksum for source in sources]
    return {
        "samples": ends[-1],
        "data": prints[0] if is_lone else digest_of(prints, ends),
        **({"the content of the data": digest_of(whole)} if any(whole) else {}),
    }


class Renumbered:
    """A dataset of the `given` sources, read by the ids of `numbered`."""

    def __init__(
        self, dataset: Any, given: Sequence[NumberedSource], numbered: Sequence[NumberedSource]
    ) -> None:
        self._dataset, self._ends = dataset, np.cumsum([source.samples for source in numbered])
        own_ends = dict(zip(given, np.cumsum([source.samples for source in given]), strict=True))
        self._shifts = np.array([own_ends.get(source, 0) for source in numbered]) - self._ends

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> Any:
        return self._dataset[int(self.indices(np.array(index)))]

    def indices(self, ids: np.ndarray) -> np.ndarray:
        """Map sample ids to indices of the dataset. Those of a removed source have none."""
        return np.asarray(ids + self._shifts[np.searchsorted(self._ends, ids, side="right")])
