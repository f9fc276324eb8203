"""Starting ranks, talking to SLURM, and checking that both work."""
