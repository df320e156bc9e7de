/* Jobs of two ranks that stand still under any MPI, where no message explains it. A comment "at:CASE" marks
 * the line that the report must name. */
#include "world.h"

#include <pthread.h>

static int token;

static void meet (void)
{
    say_ready ();
    MPI_Barrier (MPI_COMM_WORLD);
}

CASE (unsent)
{
    MPI_Request request;
    start ();
    if (world_rank == 1) {
        MPI_Irecv (&token, 1, MPI_INT, 0, 42, MPI_COMM_WORLD, &request);
        MPI_Waitall (1, &request, MPI_STATUSES_IGNORE); /* at:unsent */
    }
    meet ();
}

CASE (polling)
{
    MPI_Request request;
    start ();
    if (world_rank == 1) {
        MPI_Irecv (&token, 1, MPI_INT, 0, 7, MPI_COMM_WORLD, &request);
        for (int done = 0; !done;)
            MPI_Test (&request, &done, MPI_STATUS_IGNORE); /* at:polling */
    }
    meet ();
}

CASE (lone_fence)
{
    MPI_Win window;
    int *base;
    start ();
    MPI_Win_allocate (8, 4, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window);
    if (world_rank == 1)
        MPI_Win_fence (0, window); /* at:lone_fence */
    meet ();
}

CASE (lone_resize)
{
    MPI_File file;
    start ();
    MPI_File_open (MPI_COMM_WORLD, "result", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    if (world_rank == 1)
        MPI_File_set_size (file, 4096); /* at:lone_resize */
    meet ();
}

static void *tick (void *is_busy)
{
    for (double end = now_ms () + 60000; access ("go", F_OK) != 0 && now_ms () < end;)
        if (!is_busy)
            sleep_ms (500);
    MPI_Send (&token, 1, MPI_INT, 1 - world_rank, 0, MPI_COMM_WORLD);
    return NULL;
}

/* The second thread is a progress bar's, or with an argument it computes. It sends once `go` exists. */
CASE (second_thread)
{
    pthread_t thread;
    int provided;
    MPI_Init_thread (NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank (MPI_COMM_WORLD, &world_rank);
    REQUIRE (pthread_create (&thread, NULL, tick, args[0]) == 0);
    say_ready ();
    MPI_Recv (&token, 1, MPI_INT, 1 - world_rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* at:second_thread */
    pthread_join (thread, NULL);
    finish ();
}

/* With one rank. */
CASE (from_itself)
{
    start ();
    MPI_Recv (&token, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}
