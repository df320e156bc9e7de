/* Each rank says where it is, and rank 0 shows that they all found each other. */
#include <mpi.h>
#include <stdio.h>

int main (int argc, char **argv)
{
    char host[MPI_MAX_PROCESSOR_NAME];
    int rank, size, length, sum;

    MPI_Init (&argc, &argv);
    MPI_Comm_rank (MPI_COMM_WORLD, &rank);
    MPI_Comm_size (MPI_COMM_WORLD, &size);
    MPI_Get_processor_name (host, &length);
    printf ("hello from rank %d of %d on %s\n", rank, size, host);
    MPI_Reduce (&rank, &sum, 1, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf ("the ranks add up to %d\n", sum);
    MPI_Finalize ();
    return 0;
}
