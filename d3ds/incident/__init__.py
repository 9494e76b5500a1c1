"""Looking into a run: what each step trained on, its spikes, and the documents behind them."""
