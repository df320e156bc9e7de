/* MPI 4 Sessions. */
#include "world.h"

#ifdef MPI_SESSION_NULL

static MPI_Comm from_group (MPI_Group group, const char *tag)
{
    MPI_Comm comm;
    REQUIRE (MPI_Comm_create_from_group (group, tag, MPI_INFO_NULL, MPI_ERRORS_RETURN, &comm) == MPI_SUCCESS);
    return comm;
}

/* Two communicators with one id would take each other's messages. */
static void require_distinct (MPI_Comm first, MPI_Comm second)
{
    int rank, size, sent[] = { 1, 2 }, received;
    MPI_Request requests[2];
    MPI_Comm_rank (first, &rank);
    MPI_Comm_size (first, &size);
    MPI_Isend (&sent[0], 1, MPI_INT, (rank + 1) % size, 0, first, &requests[0]);
    MPI_Isend (&sent[1], 1, MPI_INT, (rank + 1) % size, 0, second, &requests[1]);
    MPI_Recv (&received, 1, MPI_INT, MPI_ANY_SOURCE, 0, second, MPI_STATUS_IGNORE);
    REQUIRE (received == 2);
    MPI_Recv (&received, 1, MPI_INT, MPI_ANY_SOURCE, 0, first, MPI_STATUS_IGNORE);
    MPI_Waitall (2, requests, MPI_STATUSES_IGNORE);
}

/* Closing a session waits for nobody, and Open MPI's TCP transport aborts if a peer closes while
 * an acknowledgement is on its way, under mpirun too. So ranks keep receiving until all are done,
 * and then stop until all have stopped.
 */
static void drain (MPI_Comm comm, int round)
{
    char path[64];
    int found;
    for (int step = 0; step < 3; step++) {
        sprintf (path, "%s.%d.%d.%d", getenv ("PMIX_NAMESPACE"), round, step, world_rank);
        create_file (path);
        for (int rank = 0, waited = 0; rank < world_size; waited++) {
            REQUIRE (waited < 30000);
            for (int i = 0; step < 2 && i < 20; i++)
                MPI_Iprobe (MPI_ANY_SOURCE, 0, comm, &found, MPI_STATUS_IGNORE);
            sprintf (path, "%s.%d.%d.%d", getenv ("PMIX_NAMESPACE"), round, step, rank);
            if (access (path, F_OK) == 0)
                rank++;
            else
                sleep_ms (1);
        }
    }
}

/* sessions ROUNDS: each round opens a session, and rank 0 prints the sizes that it finds. */
CASE (sessions)
{
    for (int round = 0; round < atoi (args[0]); round++) {
        MPI_Session session;
        MPI_Group all, node, every_other;
        int sets;
        MPI_Session_init (MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
        MPI_Session_get_num_psets (session, MPI_INFO_NULL, &sets);
        MPI_Group_from_session_pset (session, "mpi://WORLD", &all);
        MPI_Group_from_session_pset (session, "mpix://SHARED", &node);
        MPI_Group_rank (all, &world_rank);
        MPI_Group_size (all, &world_size);
        MPI_Group_range_incl (all, 1, (int[][3]){ { world_rank % 2, world_size - 1, 2 } }, &every_other);
        MPI_Comm comms[] = { from_group (all, "a"), from_group (all, "a"), from_group (node, "node"),
                             from_group (every_other, world_rank % 2 ? "odd" : "even") };
        require_distinct (comms[0], comms[1]);
        int sizes[] = { talk (comms[0]), talk (comms[2]), talk (comms[3]) };
        if (world_rank == 0)
            printf ("%d sets: %d %d %d\n", sets, sizes[0], sizes[1], sizes[2]);
        drain (comms[0], round);
        for (int i = 0; i < 4; i++)
            MPI_Comm_free (&comms[i]);
        MPI_Session_finalize (&session);
    }
}

/* pset NAME: each rank prints its rank in that process set, and the set's size.
 * Open MPI 5.0 writes past the end of such a group, under mpirun too, so this needs version 6. */
CASE (pset)
{
    MPI_Session session;
    MPI_Group group;
    int rank, size;
    MPI_Session_init (MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset (session, args[0], &group);
    MPI_Group_rank (group, &rank);
    MPI_Group_size (group, &size);
    printf ("%d of %d\n", rank, size);
    MPI_Group_free (&group);
    MPI_Session_finalize (&session);
}

#endif
