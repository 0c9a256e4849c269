"""The recipe `auto`: from labelled images to the best classifier, with a score that can be trusted."""
