"""Token files: their formats, how they are written, and the cache that holds them."""
