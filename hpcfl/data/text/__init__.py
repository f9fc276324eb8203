"""Text on its way into a store: tokenised as it is read, then cut or split, and padded."""
