"""From a global batch's sample ids to this rank's micro-batches."""
