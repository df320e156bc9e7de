/* Fault tolerance. */
#include "world.h"

#include <mpi-ext.h>

#ifdef MPIX_ERR_PROC_FAILED

/* The last rank dies between two reductions. The others shrink, and reduce among themselves. */
CASE (reduce_on)
{
    MPI_Comm survivors;
    int one = 1, sum;
    start ();
    MPI_Comm_set_errhandler (MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Barrier (MPI_COMM_WORLD);
    if (world_rank == world_size - 1)
        raise (SIGKILL);
    REQUIRE (MPI_Allreduce (&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD) != MPI_SUCCESS);
    MPIX_Comm_revoke (MPI_COMM_WORLD);
    REQUIRE (MPIX_Comm_shrink (MPI_COMM_WORLD, &survivors) == MPI_SUCCESS);
    REQUIRE (MPI_Allreduce (&one, &sum, 1, MPI_INT, MPI_SUM, survivors) == MPI_SUCCESS);
    REQUIRE (sum == world_size - 1);
    finish ();
}

/* The last rank dies, and the first spawns another in its place. */
CASE (replace)
{
    MPI_Comm other;
    int message = 5;
    start ();
    MPI_Comm_get_parent (&other);
    if (other == MPI_COMM_NULL) {
        MPI_Comm_set_errhandler (MPI_COMM_WORLD, MPI_ERRORS_RETURN);
        if (world_rank == world_size - 1)
            raise (SIGKILL);
        REQUIRE (MPI_Recv (&message, 1, MPI_INT, world_size - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
        if (world_rank == 0) {
            MPI_Comm_spawn (program, (char *[]){ "replace", NULL }, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other,
                            MPI_ERRCODES_IGNORE);
            MPI_Recv (&message, 1, MPI_INT, 0, 0, other, MPI_STATUS_IGNORE);
            puts ("replaced");
        }
    }
    else
        MPI_Send (&message, 1, MPI_INT, 0, 0, other);
    if (other != MPI_COMM_NULL)
        MPI_Comm_disconnect (&other);
    MPI_Finalize ();
}

/* survive FIRST SECONDS [external]: the ranks from FIRST on die, or wait to be killed. The others
 * note when they hear of it, shrink, and work on for that long.
 */
CASE (survive)
{
    MPI_Comm survivors;
    int message, first = atoi (args[0]);
    start ();
    MPI_Comm_set_errhandler (MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    /* Only a dead rank's host may report it, so nobody has talked to these ranks. */
    if (world_rank >= first && args[2]) {
        create_file ("doomed");
        linger ();
    }
    if (world_rank >= first) {
        await_file ("survivors-ready");
        stamp ("fault");
        raise (SIGKILL);
    }
    create_file ("survivors-ready");
    for (int dead = first; dead < world_size; dead++)
        REQUIRE (MPI_Recv (&message, 1, MPI_INT, dead, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    if (world_rank == 0)
        stamp ("told");
    REQUIRE (MPIX_Comm_shrink (MPI_COMM_WORLD, &survivors) == MPI_SUCCESS);
    sleep_ms (atoi (args[1]) * 1000);
    REQUIRE (talk (survivors) == first);
    finish ();
}

#endif
