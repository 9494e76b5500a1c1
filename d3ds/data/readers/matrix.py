"""Reading a square matrix: NumPy's .npy, a table as spreadsheets save it, or a LOLIB file."""

import csv
import math
import re
from pathlib import Path

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from d3ds.errors import D3dsError
from d3ds.files import read_text, reading

_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[^,.]*,[^,.]*")  # 1,234 may be either
Row = tuple[int, list[str]]
"""A line's number and its cells."""


def read_matrix(path: Path) -> np.ndarray:
    """The format is told by the content, whatever the file's name."""
    if path.is_dir():
        raise D3dsError(f"{path} is a folder; to solve a window of a run, add --window")
    with reading(path), path.open("rb") as file:
        is_npy = file.read(len(MAGIC_PREFIX)) == MAGIC_PREFIX
    return _read_npy(path) if is_npy else _read_table(path)


def _read_npy(path: Path) -> np.ndarray:
    try:
        matrix = np.load(path, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise D3dsError(f"{path}: {error}") from None
    if (
        matrix.ndim != 2
        or not 0 < len(matrix) == matrix.shape[1]
        or matrix.dtype.kind not in "biuf"
    ):
        raise D3dsError(f"{path}: this is {matrix.dtype} of shape {matrix.shape}, no square matrix")
    if not np.isfinite(matrix).all():
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        raise D3dsError(f"{path}: entry [{row}, {column}] is {matrix[row, column]}")
    return matrix.astype(np.float64)


def _read_table(path: Path) -> np.ndarray:
    rows = _rows(read_text(path))
    # Titles, comments and a header are the lines above the first that ends in a number.
    while rows and not _is_number(rows[0][1][-1]):
        del rows[0]
    if not rows:
        raise D3dsError(f"{path} holds no numbers")
    if len(rows) > 1 and len(rows[0][1]) == 1 and rows[0][1][0].isdecimal():
        return _lolib(path, int(rows[0][1][0]), rows[1:])
    if len(rows) > 1 and rows[0][1] == ["", *(cells[0] for _, cells in rows[1:])]:  # numeric labels
        rows = [(line, cells[1:]) for line, cells in rows[1:]]
    elif len(rows) == len(rows[0][1]) + 1 and rows[0][1] == list(map(str, range(len(rows) - 1))):
        del rows[0]  # the header 0, 1, 2, ... that pandas writes
    elif all(len(cells) == len(rows) + 1 for _, cells in rows) and _has_labels(rows):
        rows = [(line, cells[1:]) for line, cells in rows]
    for line, cells in rows:
        if len(cells) != len(rows):
            raise D3dsError(
                f"{path}, line {line}: a square matrix of {len(rows)} rows needs {len(rows)} "
                f"numbers in each, and here are {len(cells)}"
            )
    return np.array([[_number(path, n, c) for c in cells] for n, cells in rows])


def _has_labels(rows: list[Row]) -> bool:
    first = [cells[0] for _, cells in rows]
    is_index = len(rows) > 2 and first == list(map(str, range(len(rows))))
    return is_index or not any(_is_number(cell) for cell in first)


def _rows(text: str) -> list[Row]:
    """The lines that hold anything, with their numbers as Python writes them."""
    text = text.replace("\N{MINUS SIGN}", "-")
    lines = [(n, line) for n, line in enumerate(text.splitlines(), 1) if line.strip()[:1] != "#"]
    body = [line for _, line in lines if re.search(r"\d", line)]
    separator = next((mark for mark in ";\t|," if body and mark in body[-1].strip()), None)
    rows = []
    for number, line in lines:
        split = next(csv.reader([line], delimiter=separator), []) if separator else line.split()
        cells = [cell.strip() for cell in split]
        if separator != ",":
            cells = [c.replace(",", ".") if _DECIMAL_COMMA.fullmatch(c) else c for c in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append((number, cells))
    while rows and all(cells[0] == "" for _, cells in rows):  # an empty first column
        rows = [(number, cells[1:]) for number, cells in rows]
    return rows


def _lolib(path: Path, size: int, rows: list[Row]) -> np.ndarray:
    values = [_number(path, n, cell) for n, cells in rows for cell in cells]
    if len(values) != size * size:
        raise D3dsError(
            f"{path}: the first line announces {size} x {size} numbers, and {len(values)} follow"
        )
    return np.array(values).reshape(size, size)


def _is_number(cell: str) -> bool:
    """1,234 counts, so that its row is refused and not taken for a title."""
    try:
        float(cell.replace(",", "", 1))
    except ValueError:
        return False
    return True


def _number(path: Path, line: int, cell: str) -> float:
    if "," in cell or not _is_number(cell) or not math.isfinite(float(cell)):
        raise D3dsError(
            f"{path}, line {line}: '{cell[:40]}' is not a finite number written like -1234.5"
        )
    return float(cell)
