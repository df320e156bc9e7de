"""Rank 1 names another root than the rest do, so nobody sends."""

from mpi4py import MPI


def share_mesh(comm):
    comm.bcast(None, root=2 if comm.rank == 1 else 1)  # at:python


share_mesh(MPI.COMM_WORLD)
MPI.COMM_WORLD.Barrier()
