"""Data scheduling for language models on DeepSpeed.

The names in `__all__` are the whole Python interface. Every submodule is private.
"""

from d3ds.errors import D3dsError

__all__ = ["D3dsError"]
