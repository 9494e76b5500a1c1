"""`d3ds compare`: paired runs of several policies, and a verdict on each."""
