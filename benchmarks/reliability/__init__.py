"""Kills, threads, interrupts, many files and many checkpoints, at sizes that the tests cannot afford."""
