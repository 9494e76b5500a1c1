"""`d3ds bench`: what scheduling costs on this machine, as ratios from one run."""

IN_PROCESS = (
    *("sketch", "solvers", "balance", "store", "report"),
    *("spikes", "find", "prepare", "scale", "check"),
)
ON_RANKS = (
    *("pretraining", "sft", "step", "record", "layout", "prefixes", "watch"),
    *("steer", "select", "memory", "sizing", "bucket", "checkpoint"),
)
ON_ONE_RANK = ("fidelity", "estimates", "pairs")
BENCHMARKS = IN_PROCESS + ON_RANKS + ON_ONE_RANK
