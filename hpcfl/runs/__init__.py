"""The run folder: config, metrics, checkpoints and result. Reading one needs no torch."""
