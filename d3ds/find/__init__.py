"""`d3ds find`: a passage, a benchmark or duplicates in the token files of a config or a run."""
