"""Reads a square matrix from NumPy's .npy, a table as spreadsheets save it, or a LOLIB file."""

import re
from pathlib import Path

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from d3ds.errors import D3dsError
from d3ds.files import read_text, reading

_NUMBER = re.compile(r'[\s"]*[-+]?([\d.][-+\d.,e]*|nan|inf)[\s"]*', re.I)
_SEPARATORS = ";\t|,"
_DECIMAL_COMMA = re.compile(r",(?!\d{3}\b)|(?<=\b0),|(?<=\d{4}),")  # 1,234 is ambiguous


def read_matrix(path: Path) -> np.ndarray:
    if path.is_dir():
        raise D3dsError(f"{path} is a folder; to solve a window of a run, add --window")
    with reading(path), path.open("rb") as file:
        is_npy = file.read(len(MAGIC_PREFIX)) == MAGIC_PREFIX
    try:
        matrix = np.load(path, allow_pickle=False) if is_npy else _parse_table(read_text(path))
    except (ValueError, EOFError) as error:
        raise D3dsError(f"{path}: {str(error).partition('; use `')[0]}") from None
    is_square = matrix.ndim == 2 and 0 < len(matrix) == matrix.shape[1]
    if not is_square or matrix.dtype.kind not in "biuf":
        raise D3dsError(f"{path}: this is {matrix.dtype} of shape {matrix.shape}, no square matrix")
    for row, column in np.argwhere(~np.isfinite(matrix)):
        raise D3dsError(f"{path}: entry [{row}, {column}] is {matrix[row, column]}")
    return matrix.astype(np.float64)


def _parse_table(text: str) -> np.ndarray:
    lines = text.replace("\N{MINUS SIGN}", "-").splitlines()
    lines = [line for line in lines if not re.match(r"\s*#|[\s;|,]*$", line)]
    separator = next((mark for mark in _SEPARATORS if lines and mark in lines[-1].strip()), None)
    # Titles and a header of names are the lines above the first that ends in a number.
    while lines and not _NUMBER.fullmatch(lines[0].rstrip(f" {_SEPARATORS}").split(separator)[-1]):
        del lines[0]
    if not lines:
        raise ValueError("it holds no numbers")
    if len(lines) > 1 and lines[0].strip().isdecimal():  # LOLIB: the size, then the entries
        return np.loadtxt([" ".join(lines[1:])]).reshape(int(lines[0]), int(lines[0]))
    if separator != ",":
        lines = [_DECIMAL_COMMA.sub(".", line) for line in lines]
    cells = np.char.strip(np.loadtxt(lines, str, delimiter=separator, quotechar='"', ndmin=2))
    cells = _without_labels(cells[:, (cells != "").any(axis=0)])
    return np.loadtxt(["\t".join(row) for row in cells], delimiter="\t", comments=None, ndmin=2)


def _without_labels(cells: np.ndarray) -> np.ndarray:
    """Drop a first column of labels, and the header 0, 1, 2, ... that pandas writes."""
    (rows, columns), top, left = cells.shape, cells[0].tolist(), cells[:, 0].tolist()
    index = list(map(str, range(min(rows, columns))))
    if top == left and not top[0]:
        return cells[1:, 1:]
    if rows == columns + 1 and top == index:
        return cells[1:]
    has_labels = (rows > 2 and left == index) or not any(map(_NUMBER.fullmatch, left))
    return cells[:, 1:] if columns == rows + 1 and has_labels else cells
