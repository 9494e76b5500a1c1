"""Cuts, packs, masks and scores the tokens of token files as training samples."""
