"""Federated training. Start with `round.py`, and then `local.py`."""
