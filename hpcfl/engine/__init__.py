"""The round, local training and stacked layers."""
