"""Loading turns a global batch's sample ids into this rank's micro-batches."""
