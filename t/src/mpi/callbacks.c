/* Healthy jobs of two ranks, in which the program's own code runs within an MPI call until the file `go`
 * exists. Rank 1 has a pending receive meanwhile, and rank 0 waits for rank 1. */
#include "world.h"

#include <sys/time.h>

static int token;
static MPI_Request pending;

/* It spins, as a rank that waits for a message does. */
static void work (void)
{
    say_ready ();
    for (double end = now_ms () + 60000; access ("go", F_OK) != 0;)
        for (volatile int i = 0; i < 1000000; i++)
            REQUIRE (i > 0 || now_ms () < end);
}

/* Returns on rank 1 alone. */
static void begin (void)
{
    start ();
    if (world_rank == 1) {
        MPI_Irecv (&token, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, &pending);
        return;
    }
    say_ready ();
    MPI_Recv (NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Send (&token, 1, MPI_INT, 1, 0, MPI_COMM_WORLD);
    finish ();
    exit (0);
}

static void end (void)
{
    MPI_Send (NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD);
    MPI_Wait (&pending, MPI_STATUS_IGNORE);
    finish ();
}

static void merge (void *in, void *out, int *count, MPI_Datatype *type)
{
    work ();
}

/* Here it is rank 0 that works, with the pending receive of a barrier. */
CASE (slow_operator)
{
    MPI_Op op;
    MPI_Request barrier;
    MPI_Comm other;
    int sum;
    start ();
    MPI_Comm_dup (MPI_COMM_WORLD, &other);
    MPI_Op_create (merge, 1, &op);
    if (world_rank == 0)
        MPI_Ibarrier (other, &barrier);
    else
        say_ready ();
    MPI_Reduce (&token, &sum, 1, MPI_INT, op, 0, MPI_COMM_WORLD);
    MPI_Barrier (MPI_COMM_WORLD);
    if (world_rank != 0)
        MPI_Ibarrier (other, &barrier);
    MPI_Wait (&barrier, MPI_STATUS_IGNORE);
    finish ();
}

static void on_error (MPI_Comm *comm, int *code, ...)
{
    work ();
}

CASE (slow_error_handler)
{
    MPI_Errhandler handler;
    begin ();
    MPI_Comm_create_errhandler (on_error, &handler);
    MPI_Comm_set_errhandler (MPI_COMM_WORLD, handler);
    MPI_Recv (NULL, 0, MPI_INT, 99, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    end ();
}

static void on_alarm (int signal)
{
    work ();
}

/* Rank 1's message has come when its handler returns. Rank 0 waits for an answer. */
CASE (slow_signal_handler)
{
    start ();
    if (world_rank == 1) {
        /* This timer counts CPU time, so it cannot expire before the call, however busy the machine is. */
        signal (SIGPROF, on_alarm);
        setitimer (ITIMER_PROF, &(struct itimerval) { .it_value.tv_usec = 50000 }, NULL);
        MPI_Recv (NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else {
        await_file ("ready.1");
        say_ready ();
        MPI_Ssend (NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD);
    }
    finish ();
}

/* The profiling layer of this program, which only the next case calls. */
int MPI_Mprobe (int source, int tag, MPI_Comm comm, MPI_Message *message, MPI_Status *status)
{
    work ();
    return PMPI_Mprobe (source, tag, comm, message, status);
}

CASE (slow_profiler)
{
    MPI_Message message;
    begin ();
    MPI_Mprobe (MPI_PROC_NULL, 0, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
    end ();
}

static int query (void *state, MPI_Status *status)
{
    return MPI_SUCCESS;
}

static int release (void *state)
{
    return MPI_SUCCESS;
}

static int cancel (void *state, int is_complete)
{
    return MPI_SUCCESS;
}

static MPI_Request requests[2];

/* A timer stands for the device that completes the request. */
static void on_tick (int signal)
{
    if (access ("go", F_OK) == 0)
        MPI_Grequest_complete (requests[1]);
    else
        ualarm (200000, 0);
}

CASE (generalized_request)
{
    int index;
    begin ();
    requests[0] = pending;
    MPI_Grequest_start (query, release, cancel, NULL, &requests[1]);
    signal (SIGALRM, on_tick);
    ualarm (200000, 0);
    say_ready ();
    MPI_Waitany (2, requests, &index, MPI_STATUS_IGNORE);
    end ();
}
