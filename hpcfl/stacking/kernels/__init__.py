"""Products, convolutions and pools for a whole stack, with quick second derivatives."""
