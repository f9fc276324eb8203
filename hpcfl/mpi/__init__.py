"""The ranks of a job and what passes between them. Only this package imports mpi4py."""
