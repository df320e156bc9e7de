/* A job that hangs inside MPI, for `ps` and `stacks`. */
#include "world.h"

static void await_halo (void)
{
    int cell;
    MPI_Recv (&cell, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/* The last rank waits for a message that never comes, and the others for it. */
CASE (halo)
{
    start ();
    say_ready ();
    if (world_rank == world_size - 1)
        await_halo ();
    MPI_Barrier (MPI_COMM_WORLD);
    finish ();
}

/* Naps until the file `sampled` exists. Rank 0 then prints by how many ms any nap was too long. */
CASE (time_pauses)
{
    const int nap = 20;
    double longest = 0, of_all;
    start ();
    MPI_Barrier (MPI_COMM_WORLD);
    /* The last ranks are still spinning in the barrier. */
    sleep_ms (3000);
    if (world_rank == 0)
        puts ("ready");
    for (int naps = 0; naps < 10000 && access ("sampled", F_OK) != 0; naps++) {
        double began = now_ms ();
        sleep_ms (nap);
        double over = now_ms () - began - nap;
        longest = over > longest && access ("sampled", F_OK) != 0 ? over : longest;
    }
    MPI_Reduce (&longest, &of_all, 1, MPI_DOUBLE, MPI_MAX, 0, MPI_COMM_WORLD);
    if (world_rank == 0)
        printf ("%.1f\n", of_all);
    MPI_Finalize ();
}
