"""Questions about runs: which policy is better, and how good an estimator is. Private."""
