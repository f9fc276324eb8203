"""What passes between clients, ranks and the server: sums, Allreduce and clients' states."""
