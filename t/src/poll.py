"""Rank 1 polls for a message that nobody sends."""

from mpi4py import MPI

if MPI.COMM_WORLD.rank == 1:
    request = MPI.COMM_WORLD.Irecv(bytearray(4), 0)
    while not request.Test():  # at:python_polls
        pass
MPI.COMM_WORLD.Barrier()
