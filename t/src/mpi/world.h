/* What the cases of the MPI program share. */
#ifndef WORLD_H
#define WORLD_H

#include "../cases.h"

#include <mpi.h>

extern int world_rank, world_size;

void start (void);

/* Makes the file `ready.RANK`. */
void say_ready (void);

/* Finalizes. Rank 0 prints "done". */
void finish (void);

/* Has every pair of ranks in `comm` talk. Returns its size. */
int talk (MPI_Comm comm);

/* Passes a message around a graph communicator that MPI may reorder. Returns its size. */
int talk_in_reordered_ring (MPI_Comm comm);

int world_attribute (int key);

#endif
