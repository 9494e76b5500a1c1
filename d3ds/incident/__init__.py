"""Finds a run's loss spikes, and traces any step to its samples, documents and text."""
