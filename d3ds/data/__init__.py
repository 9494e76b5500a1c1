"""This package turns files into training samples. It is private.

Each layer imports only those before it: `remote` (URLs), `readers` (records), `chat` (templates and
loss masks), `tokens` (token files and the cache), `samples` (datasets).
"""
