"""Fine-tuning on the target."""
