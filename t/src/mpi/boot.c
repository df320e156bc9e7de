/* Starting and ending MPI_COMM_WORLD. */
#include "world.h"

/* Rank 0 prints how many ranks share each rank's node. */
CASE (layout)
{
    MPI_Comm node;
    start ();
    int sharing[world_size];
    MPI_Comm_split_type (MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    int here = talk (node);
    REQUIRE (talk (MPI_COMM_WORLD) == world_size);
    MPI_Gather (&here, 1, MPI_INT, sharing, 1, MPI_INT, 0, MPI_COMM_WORLD);
    for (int i = 0; world_rank == 0 && i < world_size; i++)
        printf ("%d%c", sharing[i], i + 1 < world_size ? ' ' : '\n');
    MPI_Finalize ();
}

/* A ring whose ranks MPI may reorder. */
CASE (graph)
{
    start ();
    REQUIRE (talk_in_reordered_ring (MPI_COMM_WORLD) == world_size);
    finish ();
}

/* Rank 0 prints how many ranks share its socket, and its hardware thread. */
CASE (neighbours)
{
    MPI_Comm socket, thread;
    start ();
    MPI_Comm_split_type (MPI_COMM_WORLD, OMPI_COMM_TYPE_SOCKET, 0, MPI_INFO_NULL, &socket);
    MPI_Comm_split_type (MPI_COMM_WORLD, OMPI_COMM_TYPE_HWTHREAD, 0, MPI_INFO_NULL, &thread);
    int on_socket = talk (socket), on_thread = talk (thread);
    if (world_rank == 0)
        printf ("%d %d\n", on_socket, on_thread);
    MPI_Finalize ();
}

/* environment KEY...: each rank prints its app number, the universe's size, and MPI_INFO_ENV. */
CASE (environment)
{
    char value[MPI_MAX_INFO_VAL + 1];
    int found;
    start ();
    printf ("%d %d %d", world_rank, world_attribute (MPI_APPNUM), world_attribute (MPI_UNIVERSE_SIZE));
    for (char **key = args; *key; key++) {
        MPI_Info_get (MPI_INFO_ENV, *key, MPI_MAX_INFO_VAL, value, &found);
        printf (" %s", found ? value : "-");
    }
    printf ("\n");
    MPI_Finalize ();
}

/* late_work MILLISECONDS: rank 0 works on for that long after MPI_Finalize. */
CASE (late_work)
{
    start ();
    MPI_Finalize ();
    if (world_rank == 0) {
        sleep_ms (atoi (args[0]));
        puts ("done");
    }
}

/* abort CODE: by the last rank. */
CASE (abort)
{
    start ();
    if (world_rank == world_size - 1)
        MPI_Abort (MPI_COMM_WORLD, atoi (args[0]));
    linger ();
}

/* Rank 0 prints the milliseconds that MPI_Init and MPI_Finalize take together. */
CASE (time_start)
{
    double began = now_ms ();
    start ();
    MPI_Finalize ();
    if (world_rank == 0)
        printf ("%.3f\n", now_ms () - began);
}

/* Each rank prints its number, and the clock's milliseconds before MPI_Init and after MPI_Finalize. */
CASE (time_span)
{
    double began = now_ms ();
    start ();
    MPI_Finalize ();
    printf ("%d %.3f %.3f\n", world_rank, began, now_ms ());
}

/* Prints a line that stays in stdio's buffer unless that is a terminal's, and is killed. */
CASE (last_words)
{
    setvbuf (stdout, NULL, isatty (STDOUT_FILENO) ? _IOLBF : _IOFBF, BUFSIZ);
    printf ("caf\xe9\r\n");
    fputs ("apart\n", stderr);
    raise (SIGKILL);
}

/* The job's directory in /dev/shm is deleted, as at a logout, before the ranks make a shared window. */
CASE (logout)
{
    MPI_Win window;
    int *own;
    start ();
    MPI_Barrier (MPI_COMM_WORLD);
    if (world_rank == 0) {
        REQUIRE (system ("rm -r \"$OMPI_MCA_osc_sm_backing_directory\"") == 0);
        await_file (getenv ("OMPI_MCA_osc_sm_backing_directory"));
    }
    MPI_Win_allocate_shared (sizeof (int), sizeof (int), MPI_INFO_NULL, MPI_COMM_WORLD, &own, &window);
    MPI_Win_free (&window);
    finish ();
}
