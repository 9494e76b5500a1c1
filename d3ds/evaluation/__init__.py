"""`d3ds eval`: perplexity by domain, and the tasks of lm-evaluation-harness. Private."""
