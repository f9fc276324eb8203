"""Stack a module that cannot be traced, by running it as it is under `torch.vmap`."""
