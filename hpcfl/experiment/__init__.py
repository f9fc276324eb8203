"""One run: set-up, pretraining, early stopping and fine-tuning."""
