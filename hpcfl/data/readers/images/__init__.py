"""Which image file has which label, split and owner. `folders.read_images` chooses among these."""
