"""The files of run folders and sweep folders. Other packages write only logs into them."""
