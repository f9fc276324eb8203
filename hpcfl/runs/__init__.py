"""The files of run folders and sweep folders. No other package reads or writes them."""
