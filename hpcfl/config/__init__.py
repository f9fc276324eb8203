"""A run's options: where they come from, what they may be, and the parts that they name."""
