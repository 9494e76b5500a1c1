"""Files in buckets and on servers, read through fsspec."""
