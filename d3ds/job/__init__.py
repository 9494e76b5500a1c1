"""A config with its defaults filled in, its files opened and its stages planned."""
