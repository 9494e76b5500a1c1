"""The built-in training loop, which `deepspeed --module d3ds.train CONFIG` starts. Private."""
