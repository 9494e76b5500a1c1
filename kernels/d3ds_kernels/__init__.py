"""Compiled inner loops of d3ds. Private."""
