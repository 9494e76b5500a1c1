"""Renders conversations with a chat template, and finds the text that the loss counts.

`conversations` parses a record. `render` is the entry point for the rest.
"""
