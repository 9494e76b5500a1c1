"""Backends give one interface to each engine's ranks, weights and gradients. They are private."""
