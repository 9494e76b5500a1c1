"""The ways into a user's loop: `attach` with its scheduler, and the batch samplers."""
