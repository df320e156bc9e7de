/* Does as Julia and the JVM do: handles SIGSEGV itself, and only then loads MPI.
 *
 *   safepoint LIBMPI
 *
 * Prints who has SIGSEGV after MPI_Init.
 */
#include <dlfcn.h>
#include <err.h>
#include <signal.h>
#include <stdio.h>

static void ours (int number)
{
}

int main (int argc, char **argv)
{
    struct sigaction action;
    signal (SIGSEGV, ours);
    void *mpi = dlopen (argv[1], RTLD_NOW | RTLD_GLOBAL);
    if (!mpi)
        errx (1, "%s", dlerror ());
    ((int (*) (int *, char ***))dlsym (mpi, "MPI_Init")) (NULL, NULL);
    sigaction (SIGSEGV, NULL, &action);
    puts (action.sa_handler == ours ? "ours" : "taken");
    return ((int (*) (void))dlsym (mpi, "MPI_Finalize")) ();
}
