"""A run's records beside its store, and reading a run from Python."""
