/* Jobs of four ranks that deadlock or crash. A comment "at:CASE" marks a line that the report must name. */
#include "world.h"

static int token;

static void begin (void)
{
    start ();
    MPI_Barrier (MPI_COMM_WORLD);
}

CASE (wrong_tag)
{
    MPI_Comm reversed;
    begin ();
    MPI_Comm_split (MPI_COMM_WORLD, 0, -world_rank, &reversed);
    MPI_Comm_set_name (reversed, "halo %s\033");
    if (world_rank == 0)
        MPI_Send (&token, 1, MPI_INT, 0, 41, reversed);
    if (world_rank == 3)
        MPI_Recv (&token, 1, MPI_INT, 3, 42, reversed, MPI_STATUS_IGNORE); /* at:wrong_tag */
    MPI_Barrier (MPI_COMM_WORLD);
}

CASE (cycle)
{
    begin ();
    if (world_rank == 1 || world_rank == 2)
        MPI_Recv (&token, 1, MPI_INT, 3 - world_rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* at:cycle */
    MPI_Barrier (MPI_COMM_WORLD);
}

CASE (all_send)
{
    static char block[4 << 20];
    begin ();
    MPI_Send (block, sizeof block, MPI_CHAR, world_rank ^ 1, 5, MPI_COMM_WORLD); /* at:all_send */
}

CASE (other_collective)
{
    begin ();
    if (world_rank == 2)
        MPI_Barrier (MPI_COMM_WORLD); /* at:other_collective */
    else
        MPI_Allreduce (MPI_IN_PLACE, &token, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
}

CASE (lost_message)
{
    MPI_Request requests[2];
    int received;
    begin ();
    MPI_Irecv (&received, 1, MPI_INT, (world_rank + 3) % 4, 7, MPI_COMM_WORLD, &requests[0]);
    MPI_Isend (&token, 1, MPI_INT, world_rank ? (world_rank + 1) % 4 : MPI_PROC_NULL, 7, MPI_COMM_WORLD, &requests[1]);
    MPI_Waitall (2, requests, MPI_STATUSES_IGNORE); /* at:lost_message */
    MPI_Barrier (MPI_COMM_WORLD);
}

CASE (early_finalize)
{
    begin ();
    if (world_rank != 1)
        MPI_Barrier (MPI_COMM_WORLD); /* at:early_finalize */
    finish ();
}

CASE (bad_pointer)
{
    begin ();
    if (world_rank == 3)
        *(volatile int *)NULL = token; /* at:bad_pointer */
    MPI_Barrier (MPI_COMM_WORLD);
}
