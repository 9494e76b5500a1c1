"""The exceptions that d3ds raises on purpose."""

from d3ds.safe_text import safe_message


class D3dsError(Exception):
    """An error that the user can fix. Its message names the file, line or key at fault."""

    def __init__(self, message: str = "") -> None:
        super().__init__(safe_message(message))


class DivergedError(D3dsError):
    """Training produced a loss or weights that are not finite."""
