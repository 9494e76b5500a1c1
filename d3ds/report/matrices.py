"""The data of the report's grids, which `page/matrix.js` draws."""

import base64
from typing import Any

import numpy as np

from d3ds.report.charts import thinned
from d3ds.report.influence import Influence
from d3ds.report.windows import LARGEST_PICTURE, OrderedWindow, window_name

_LARGEST_INT16 = 32767


def packed_window(window: OrderedWindow) -> dict[str, Any]:
    """Pack upper triangles as int16 in steps of `unit`, and the sources' shares as uint8.

    The script orders the matrix itself, unless its cells are means of several batches.
    """
    size, order = len(window.order), window.order
    side, matrices = min(size, LARGEST_PICTURE), [window.advantage]
    matrices += [window.advantage[np.ix_(order, order)]] if side < size else []
    pictures = [thinned(thinned(matrix, side).T, side).T for matrix in matrices]
    triangles = np.array([matrix[np.triu_indices(side, 1)] for matrix in pictures], np.float64)
    largest = abs(triangles).max() or 1
    entry: dict[str, Any] = {
        "name": window_name(window.stage, window.index),
        "steps": [window.first_step + 1, window.first_step + size],
        "side": side,
        "order": order.tolist() if side == size else None,
        "removed": np.nan_to_num(window.figures["violation_removed"]),
        "unit": largest / _LARGEST_INT16,
        "full": np.quantile(abs(triangles), 0.95) or largest,
        "triangles": [_packed(values / largest * _LARGEST_INT16, "<i2") for values in triangles],
    }
    if window.shares is not None and window.shares.shape[1] > 1:
        strips = (window.shares, window.shares[order])
        entry["strips"] = [_packed(thinned(values, side) * 255, "u1") for values in strips]
    return entry


def packed_influence(names: list[str], found: Influence) -> dict[str, Any]:
    """List the grid's cells, with the sources to train first at the top left."""
    order = np.argsort(-np.nan_to_num(found.between).sum(axis=1), kind="stable")
    between, is_steady = (cells[np.ix_(order, order)] for cells in (found.between, found.is_steady))
    return {
        "names": [names[number] for number in order],
        "between": np.where(np.isnan(between), None, between).tolist(),  # type: ignore[call-overload]
        "isSteady": is_steady.tolist(),
        "full": np.nanquantile(abs(between), 0.9) or 1,
    }


def _packed(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(values.round().astype(dtype).tobytes()).decode()
