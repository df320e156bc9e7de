/* MPI programs that fail. */
#include "world.h"

/* crash_early RANK */
CASE (crash_early)
{
    if (strcmp (getenv ("PMIX_RANK"), args[0]) == 0) {
        signal (SIGSEGV, SIG_DFL);
        raise (SIGSEGV);
    }
    start ();
    linger ();
}

/* The last rank exits with 0 while the others finalize. */
CASE (skip_finalize)
{
    start ();
    if (world_rank == world_size - 1)
        _exit (0);
    finish ();
}

/* The last rank is killed while all talk, so that its neighbours abort over their sockets. */
CASE (killed_talking)
{
    start ();
    for (int round = 0; round < 100000; round++) {
        if (round == 20 && world_rank == world_size - 1)
            raise (SIGKILL);
        talk (MPI_COMM_WORLD);
    }
}

/* The last rank fills its memory, up to 2 GiB, while the others wait for it. */
CASE (out_of_memory)
{
    start ();
    for (int megabytes = 0; world_rank == world_size - 1 && megabytes < 2048; megabytes++) {
        char *volatile block = malloc (1 << 20);
        memset (block, 1, 1 << 20);
    }
    finish ();
}

/* lag init|finalize: the last rank makes that call only once the file `go` exists. */
CASE (lag)
{
    bool last = atoi (getenv ("PMIX_RANK")) + 1 == atoi (getenv ("OMPI_COMM_WORLD_SIZE"));
    if (last && strcmp (args[0], "init") == 0)
        await_file ("go");
    start ();
    if (last)
        await_file ("go");
    finish ();
}

/* Rank 2 exits with 0 as Fortran's STOP does, and its peers die of that. */
CASE (stops)
{
    start ();
    talk (MPI_COMM_WORLD);
    if (world_rank == 2)
        exit (0);
    MPI_Barrier (MPI_COMM_WORLD);
    finish ();
}

/* helper COMMAND: rank 0 runs another program, and prints whether that has succeeded. */
CASE (helper)
{
    start ();
    if (world_rank == 0)
        puts (system (args[0]) == 0 ? "helped" : "not helped");
    finish ();
}

/* trials finalize|receive: the last rank is killed. The others work on alone, save their result, and then
 * wait for it in that call. */
CASE (trials)
{
    start ();
    MPI_Barrier (MPI_COMM_WORLD);
    sleep_ms (500);
    if (world_rank == world_size - 1)
        raise (SIGKILL);
    sleep_ms (4000);
    puts ("saved");
    fflush (stdout);
    if (strcmp (args[0], "receive") == 0)
        MPI_Recv (NULL, 0, MPI_INT, world_size - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    finish ();
}
