"""From files to samples, and from steps to sample ids. Private."""
