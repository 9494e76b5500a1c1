"""The port on which ranks meet."""

import socket
from contextlib import ExitStack

import pytest

from d3ds.errors import D3dsError
from d3ds.train import launcher


def test_sockets_that_name_no_port_cannot_take_the_chosen_one():
    """As another job's gloo listeners would, while this job's ranks import torch."""
    chosen = [launcher.free_port() for _ in range(50)]
    with ExitStack() as held:
        others = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(50)]
        assert max(chosen) < min(other.getsockname()[1] for other in others)


def test_a_port_in_use_is_never_chosen(monkeypatch):
    free = launcher.free_port()
    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = other.getsockname()[1]
        monkeypatch.setattr(launcher, "_PORTS", [taken] * 99 + [free])
        assert launcher.free_port() == free
        monkeypatch.setattr(launcher, "_PORTS", [taken] * 100)
        with pytest.raises(D3dsError, match="no free port"):
            launcher.free_port()
