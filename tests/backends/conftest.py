import pytest


@pytest.fixture(scope="session")
def on(ranks):
    """`on(n, function, ...)` gives each of n ranks' results. With 0, it runs in this process."""

    def run(size, function, *arguments, **keywords):
        if size == 0:
            return [function(*arguments, **keywords)]
        return ranks[size].run(function, *arguments, **keywords)

    return run
