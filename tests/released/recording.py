"""Reads what record.py wrote."""

import json
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent / "recorded"


@cache
def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())
