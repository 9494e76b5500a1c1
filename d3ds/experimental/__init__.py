"""Controls, and methods that have shown no gain here. They use the core; it knows only their names.

docs/results.md has the evidence. Their names in configs and commands are public, and stay.
"""
