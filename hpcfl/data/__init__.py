"""From users' files to stores: readers, partitions and the HDF5 shards."""
