"""Many runs: their grid, the plan of what is left, its queue, and their status."""
