#include "world.h"

int world_rank, world_size;

void start (void)
{
    MPI_Init (NULL, NULL);
    MPI_Comm_rank (MPI_COMM_WORLD, &world_rank);
    MPI_Comm_size (MPI_COMM_WORLD, &world_size);
}

void finish (void)
{
    MPI_Finalize ();
    if (world_rank == 0)
        puts ("done");
}

int talk (MPI_Comm comm)
{
    int rank, size;
    MPI_Comm_rank (comm, &rank);
    MPI_Comm_size (comm, &size);
    int sent[size], received[size];
    for (int i = 0; i < size; i++)
        sent[i] = rank * size + i;
    REQUIRE (MPI_Alltoall (sent, 1, MPI_INT, received, 1, MPI_INT, comm) == MPI_SUCCESS);
    for (int i = 0; i < size; i++)
        REQUIRE (received[i] == i * size + rank);
    return size;
}

int talk_in_reordered_ring (MPI_Comm comm)
{
    MPI_Comm ring;
    int rank, size, heard;
    MPI_Comm_rank (comm, &rank);
    MPI_Comm_size (comm, &size);
    MPI_Dist_graph_create (comm, 1, &rank, (int[]){ 1 }, (int[]){ (rank + 1) % size }, (int[]){ 1 },
                           MPI_INFO_NULL, true, &ring);
    MPI_Comm_rank (ring, &rank);
    MPI_Neighbor_allgather (&rank, 1, MPI_INT, &heard, 1, MPI_INT, ring);
    REQUIRE (heard == (rank + size - 1) % size);
    MPI_Comm_free (&ring);
    return size;
}

int world_attribute (int key)
{
    int *value, found;
    MPI_Comm_get_attr (MPI_COMM_WORLD, key, &value, &found);
    REQUIRE (found);
    return *value;
}

void say_ready (void)
{
    char name[32];
    snprintf (name, sizeof name, "ready.%d", world_rank);
    create_file (name);
}
