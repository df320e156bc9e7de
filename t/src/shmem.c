/* Each processing element of an OpenSHMEM job writes to its neighbour, and prints what it got. */
#include <shmem.h>
#include <stdio.h>

int main (void)
{
    shmem_init ();
    int *inbox = shmem_malloc (sizeof (int));
    shmem_int_p (inbox, shmem_my_pe (), (shmem_my_pe () + 1) % shmem_n_pes ());
    shmem_barrier_all ();
    printf ("%d got %d\n", shmem_my_pe (), *inbox);
    shmem_finalize ();
    return 0;
}
