"""Tokenizers, the formats of token files, and the cache of tokenised input."""
