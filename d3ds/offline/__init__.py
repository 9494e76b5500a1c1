"""Jobs that prepare a run: scores, selections and domain weights."""
