"""The Zarr store of a run: sketches, orders and the ledger. Private; docs/store.md is the format."""
