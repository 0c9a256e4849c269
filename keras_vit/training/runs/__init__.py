"""A run that is safe to kill: its folder, checkpoints and logs."""
