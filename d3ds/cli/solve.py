"""`d3ds solve`."""

import json
from pathlib import Path
from typing import get_args

import click

from d3ds.cli.paths import LocalPath
from d3ds.config.schedule import SolverName


@click.command()
@click.argument("matrix", type=LocalPath())
@click.option("--solver", type=click.Choice(get_args(SolverName)), default="rsr", show_default=True)
@click.option("--window", type=click.IntRange(min=0), help="Solve this window of the run MATRIX.")
@click.option("--seed", type=int, help="Seeds the solver.  [default: 0, or the window's own]")
def solve(matrix: Path, solver: SolverName, window: int | None, seed: int | None) -> None:
    """Order an advantage matrix, where S[i,j] > 0 means: i before j.

    MATRIX is a .npy file, a CSV table, a LOLIB file, or, with --window, a run or its store.
    """
    from d3ds.data.readers.matrix import read_matrix
    from d3ds.policies import solvers
    from d3ds.store.reader import Store, find_root
    from d3ds.window import window_seed

    if window is None:
        advantage, default_seed = read_matrix(matrix), 0
    else:
        store = Store(find_root(matrix))
        advantage = store.read(store.commit(window), "advantage")
        default_seed = window_seed(store.identity["seed"], window)
    order = solvers.solve(advantage, solver, default_seed if seed is None else seed)
    click.echo(json.dumps({"order": order.tolist(), "cost": solvers.cost(advantage, order)}))
