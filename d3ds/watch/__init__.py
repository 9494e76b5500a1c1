"""A sketch of each sample's gradient, taken from the passes that training makes anyway.

A linear layer with inputs a and output gradients b has the weight gradient G = sum of b a' over the
tokens. So P'GQ = sum of (P'b)(Q'a)' for any fixed P and Q, and the sum can stop at a sample's end.
The sketch is P'GQ added up over the layers, for random P and Q (`projection`). Hooks see a and b
whole on any engine (`hooks`), and `watcher` takes them through a run.

What other parts of d3ds build on is a `Watcher`. `attach` makes one where `Schedule.watches`, as
`watching.watcher`, and a scheduler has it as `_watching.watcher`:

- `watcher.listeners` is a list of functions. After each step, and before the next is planned or a
  checkpoint is taken, every rank calls each with a `WatchedStep`. It has the sketches of this
  rank's samples, and the sums of all ranks' by source. A step whose gradient was not finite, as
  after an overflow in fp16, is left out on all ranks.
- `watcher.target_direction(samples, seed)` is the sketch of the gradient of so many samples of
  the target set, over the root of Adam's second moment. Call it on all ranks, between steps, as
  from a listener. It is one probe, so it leaves no trace.

So `step.sketches @ direction` estimates how much each own sample helps the target, and
`step.source_sums @ direction` each source. Up to rounding, none depends on the world size.
"""
