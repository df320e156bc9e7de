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

/* This source and tag fall in one of the last three of UCX's 1024 queues. */
CASE (last_queue)
{
    begin ();
    if (world_rank < 2)
        MPI_Recv (&token, 1, MPI_INT, 1 - world_rank, 331, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* at:last_queue */
    MPI_Barrier (MPI_COMM_WORLD);
}

/* Ranks 0 and 1 wait for each other, on the line on which rank 2 waits for rank 3, which only sleeps. */
CASE (hidden_cycle)
{
    begin ();
    if (world_rank == 3)
        await_file ("never");
    MPI_Recv (&token, 1, MPI_INT, world_rank ^ 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* at:hidden_cycle */
}

/* other_root bcast|reduce|gather, with two ranks. */
CASE (other_root)
{
    int results[2];
    begin ();
    if (strcmp (args[0], "bcast") == 0)
        MPI_Bcast (&token, 1, MPI_INT, 1 - world_rank, MPI_COMM_WORLD);
    if (strcmp (args[0], "reduce") == 0)
        MPI_Reduce (&token, results, 1, MPI_INT, MPI_SUM, world_rank, MPI_COMM_WORLD);
    if (strcmp (args[0], "gather") == 0)
        MPI_Gather (&token, 1, MPI_INT, results, 1, MPI_INT, world_rank, MPI_COMM_WORLD);
    finish ();
}

CASE (truncated)
{
    int pair[2] = { 0 };
    begin ();
    if (world_rank == 0)
        MPI_Send (pair, 2, MPI_INT, 1, 0, MPI_COMM_WORLD);
    if (world_rank == 1)
        MPI_Recv (pair, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* at:truncated */
    MPI_Barrier (MPI_COMM_WORLD);
}

CASE (gives_up)
{
    begin ();
    if (world_rank == 1)
        MPI_Abort (MPI_COMM_WORLD, 3); /* at:gives_up */
    MPI_Barrier (MPI_COMM_WORLD);
}
