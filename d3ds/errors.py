"""The exceptions that d3ds raises on purpose."""


class D3dsError(Exception):
    """Something the user can mend. The message names the file, line or key, and stands alone."""


class DivergedError(D3dsError):
    """Training has come to a loss or to weights that are not finite."""
