"""`attach()`: measure a window, plan it, commit it and hand it out. Private."""
