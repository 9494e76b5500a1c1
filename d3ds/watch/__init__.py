"""`watch` sketches each sample's gradient, from the passes that training makes anyway.

A linear layer with inputs a and output gradients b has the weight gradient G = sum of b a' over the
tokens. So P'GQ = sum of (P'b)(Q'a)' for any fixed P and Q, and the sum can stop at a sample's end.
The sketch is P'GQ summed over the layers, for random P and Q.

`projection` defines P and Q, `hooks` reads a and b on any engine, `compiled` does so inside a
graph, and `watcher` turns each step into a `WatchedStep` for `keeping`, `recent` and `steering`.
"""
