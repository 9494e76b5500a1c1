"""Policies: pure functions from a window's measurements to its order."""
