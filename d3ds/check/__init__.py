"""`d3ds check`: what a config would do and need, worked out before any rank starts."""
