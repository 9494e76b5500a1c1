"""`d3ds bench`: what scheduling costs on this machine, as ratios from one run."""
