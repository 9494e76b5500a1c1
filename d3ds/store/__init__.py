"""The Zarr store of a run: sketches, orders and the ledger. docs/store.md is the format."""
