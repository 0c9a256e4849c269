"""How far the scores, intervals and verdicts of a classifier can be trusted."""
