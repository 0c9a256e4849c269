"""Whole jobs that are built on `train`: fine-tuning, `auto`, Noisy Student, sweeps and the paper's suites."""
