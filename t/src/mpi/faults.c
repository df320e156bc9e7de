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
