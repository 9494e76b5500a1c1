"""From a training engine to this rank's shards of its weights and gradients. Private."""
