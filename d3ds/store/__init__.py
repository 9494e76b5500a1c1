"""A run's Zarr store of sketches, orders and losses. docs/store.md describes the format."""
