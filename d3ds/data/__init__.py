"""From files to samples. Private."""
