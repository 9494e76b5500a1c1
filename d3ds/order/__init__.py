"""Orders: which samples each step holds, before any policy sees them."""
