/* Healthy jobs that look hung from when all have made `ready.RANK` until the file `go` exists. */
#include "world.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>

static int token;

static void meet_and_finish (void)
{
    MPI_Barrier (MPI_COMM_WORLD);
    finish ();
}

/* The same answer on all ranks. It moves messages. */
static bool is_time_to_go (void)
{
    int go = access ("go", F_OK) == 0;
    MPI_Allreduce (MPI_IN_PLACE, &go, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
    return go;
}

/* With an argument, the ranks may not be traced. */
CASE (busy_rank)
{
    REQUIRE (!args[0] || prctl (PR_SET_DUMPABLE, 0) == 0);
    start ();
    say_ready ();
    if (world_rank == 1)
        await_file ("go");
    meet_and_finish ();
}

CASE (tight_loop)
{
    start ();
    say_ready ();
    for (double end = now_ms () + 60000; !is_time_to_go ();)
        REQUIRE (now_ms () < end);
    finish ();
}

/* One byte, sent over and over as one message, which is slow to pack. */
CASE (huge_transfer)
{
    const int length = 600 << 20;
    char *received = malloc (length);
    MPI_Datatype repeated;
    start ();
    MPI_Type_vector (length, 1, 0, MPI_CHAR, &repeated);
    MPI_Type_commit (&repeated);
    say_ready ();
    if (world_rank == 0)
        MPI_Send (&token, 1, repeated, 1, 0, MPI_COMM_WORLD);
    if (world_rank == 1)
        MPI_Recv (received, length, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    meet_and_finish ();
}

/* The named pipe `file` stands for a file system that is slow to answer. */
static void *serve_file (void *unused)
{
    await_file ("go");
    REQUIRE (open ("file", O_RDWR) >= 0);
    return unused;
}

CASE (slow_file)
{
    MPI_File file;
    pthread_t server;
    start ();
    say_ready ();
    if (world_rank == 0) {
        REQUIRE (pthread_create (&server, NULL, serve_file, NULL) == 0);
        MPI_File_open (MPI_COMM_SELF, "file", MPI_MODE_RDONLY, MPI_INFO_NULL, &file);
    }
    meet_and_finish ();
}

/* The puts are large, or two samples could both find rank 1 between them, and so outside MPI. */
CASE (passive_target)
{
    static char block[4 << 20];
    MPI_Win window;
    char *base;
    start ();
    MPI_Win_allocate (sizeof block, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window);
    say_ready ();
    for (double end = now_ms () + 60000; world_rank == 1 && access ("go", F_OK) != 0;) {
        REQUIRE (now_ms () < end);
        MPI_Win_lock (MPI_LOCK_EXCLUSIVE, 0, 0, window);
        for (int i = 0; i < 100; i++)
            MPI_Put (block, sizeof block, MPI_CHAR, 0, 0, sizeof block, MPI_CHAR, window);
        MPI_Win_unlock (0, window);
    }
    MPI_Win_free (&window);
    finish ();
}

CASE (server)
{
    start ();
    say_ready ();
    if (world_rank == 0) {
        MPI_Recv (&token, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else {
        await_file ("go");
        MPI_Send (&token, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
    }
    finish ();
}

/* Both ranks wait for their child: for its message, or with an argument for it to connect. */
CASE (other_job)
{
    MPI_Comm family, link;
    char port[MPI_MAX_PORT_NAME] = "";
    start ();
    MPI_Comm_get_parent (&family);
    if (family != MPI_COMM_NULL) {
        await_file ("go");
        if (args[0])
            MPI_Comm_connect (args[0], MPI_INFO_NULL, 0, MPI_COMM_WORLD, &link);
        else
            MPI_Send (&token, 1, MPI_INT, 0, 0, family);
    } else {
        MPI_Open_port (MPI_INFO_NULL, port);
        MPI_Comm_spawn (program, (char *[]){ "other_job", args[0] ? port : NULL, NULL }, 1, MPI_INFO_NULL, 0,
                        MPI_COMM_WORLD, &family, MPI_ERRCODES_IGNORE);
        say_ready ();
        if (args[0])
            MPI_Comm_accept (port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &link);
        else if (world_rank == 0)
            MPI_Recv (&token, 1, MPI_INT, 0, 0, family, MPI_STATUS_IGNORE);
        MPI_Barrier (MPI_COMM_WORLD);
    }
    if (args[0])
        MPI_Comm_disconnect (&link);
    MPI_Comm_disconnect (&family);
    MPI_Finalize ();
}

static char block[1 << 20];
static int bytes[2], words[2];

static void *write_block (void *unused)
{
    REQUIRE (write (bytes[1], block, sizeof block) == sizeof block);
    return unused;
}

static void *receive_word (void *unused)
{
    int word;
    REQUIRE (setsockopt (words[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ 60, 0 }, sizeof (struct timeval)) == 0);
    REQUIRE (recv (words[0], &word, sizeof word, MSG_WAITALL) == sizeof word);
    return unused;
}

/* Sleeps in three calls that a stop would change. It makes `woken` when a time-out of 2 s has run out. */
CASE (light_sleepers)
{
    pthread_t writer, receiver;
    static char copy[sizeof block];
    REQUIRE (pipe (bytes) == 0 && socketpair (AF_UNIX, SOCK_STREAM, 0, words) == 0);
    REQUIRE (pthread_create (&writer, NULL, write_block, NULL) == 0);
    REQUIRE (pthread_create (&receiver, NULL, receive_word, NULL) == 0);
    sleep_ms (200);
    say_ready ();
    REQUIRE (epoll_wait (epoll_create1 (0), &(struct epoll_event){ 0 }, 1, 2000) == 0);
    create_file ("woken");
    await_file ("go");
    REQUIRE (fread (copy, sizeof copy, 1, fdopen (bytes[0], "r")) == 1 && write (words[1], &token, sizeof token) > 0);
    pthread_join (writer, NULL);
    pthread_join (receiver, NULL);
    puts ("done");
}

/* Rank 0 prints the milliseconds of a loop: ROUNDS of STEPS of arithmetic and an all-reduce. */
CASE (time_loop)
{
    volatile double sum = 0;
    start ();
    MPI_Barrier (MPI_COMM_WORLD);
    double began = now_ms ();
    for (long rounds = atol (args[0]), steps = atol (args[1]); rounds > 0; rounds--) {
        for (long step = 0; step < steps; step++)
            sum = sum + step;
        MPI_Allreduce (MPI_IN_PLACE, &token, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    }
    if (world_rank == 0)
        printf ("%.1f\n", now_ms () - began);
    MPI_Finalize ();
}

/* Reads without a pause until `go` exists. A stop would cut one of these reads short. */
CASE (large_reads)
{
    const int length = 8 << 20, zeros = open ("/dev/zero", O_RDONLY);
    char *bytes = malloc (length);
    volatile double sum = 0;
    say_ready ();
    for (double end = now_ms () + 60000; access ("go", F_OK) != 0;) {
        REQUIRE (now_ms () < end && read (zeros, bytes, length) == length);
        for (int step = 0; step < 200000; step++)
            sum = sum + step;
    }
    puts ("done");
}

/* Passes a message around a ring until `go` exists. It naps, so that a few CPUs can carry many ranks. */
CASE (napping_ring)
{
    MPI_Request requests[2];
    int received;
    start ();
    say_ready ();
    for (int naps = 0, done = 1; naps < 10000 && access ("go", F_OK) != 0; naps++) {
        if (done) {
            MPI_Irecv (&received, 1, MPI_INT, (world_rank + 1) % world_size, 0, MPI_COMM_WORLD, &requests[0]);
            MPI_Isend (&token, 1, MPI_INT, (world_rank + world_size - 1) % world_size, 0, MPI_COMM_WORLD, &requests[1]);
        }
        sleep_ms (500);
        MPI_Testall (2, requests, &done, MPI_STATUSES_IGNORE);
    }
}

/* With four ranks. Rank 2 waits for rank 0's part in the barrier, and rank 0 for a message of rank 2's. But
 * rank 0's part goes on within its receive, once rank 3 has come. */
CASE (background_barrier)
{
    MPI_Request barrier;
    start ();
    say_ready ();
    if (world_rank == 3)
        await_file ("go");
    MPI_Ibarrier (MPI_COMM_WORLD, &barrier);
    if (world_rank == 0)
        MPI_Recv (&token, 1, MPI_INT, 2, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Wait (&barrier, MPI_STATUS_IGNORE);
    if (world_rank == 2)
        MPI_Send (&token, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
    finish ();
}

/* Each rank works in small steps, and asks for a message after each. */
CASE (probing_worker)
{
    start ();
    say_ready ();
    for (volatile long steps = 1; steps % 1000 != 0 || access ("go", F_OK) != 0; steps++) {
        REQUIRE (steps < 1L << 32);
        MPI_Iprobe (MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &token, MPI_STATUS_IGNORE);
    }
    meet_and_finish ();
}
