"""Reads files in buckets and on servers, through fsspec."""
