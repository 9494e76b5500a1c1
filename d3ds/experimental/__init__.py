"""Controls, and methods that have shown no gain here. The core knows them only by name.

docs/results.md has the evidence. Their names in configs and commands are public, and stay.
"""
