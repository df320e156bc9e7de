/* Spawn, connect and accept. */
#include "world.h"

#include <limits.h>

/* Returns the size of both sides together. */
static int meet (MPI_Comm other, int high)
{
    MPI_Comm both;
    MPI_Intercomm_merge (other, high, &both);
    int size = talk (both);
    MPI_Comm_free (&both);
    REQUIRE (MPI_Comm_disconnect (&other) == MPI_SUCCESS);
    return size;
}

static MPI_Comm parent (void)
{
    MPI_Comm comm;
    MPI_Comm_get_parent (&comm);
    REQUIRE (comm != MPI_COMM_NULL);
    return comm;
}

static MPI_Comm spawn (MPI_Comm from, char **argv, int count, MPI_Info hints)
{
    MPI_Comm children;
    REQUIRE (MPI_Comm_spawn (program, argv, count, hints, 0, from, &children, MPI_ERRCODES_IGNORE) == MPI_SUCCESS);
    return children;
}

/* child [VARIABLE]: prints its app number, directory and that variable. */
CASE (child)
{
    char cwd[PATH_MAX];
    start ();
    const char *value = args[0] && getenv (args[0]) ? getenv (args[0]) : "-";
    printf ("child %d/%d app %d in %s with %s\n", world_rank, world_size, world_attribute (MPI_APPNUM),
            strrchr (getcwd (cwd, sizeof (cwd)), '/'), value);
    meet (parent (), 1);
    MPI_Finalize ();
}

/* spawn COUNT VARIABLE [HINT VALUE]... */
CASE (spawn)
{
    MPI_Info hints;
    start ();
    MPI_Info_create (&hints);
    for (char **hint = args + 2; *hint; hint += 2)
        MPI_Info_set (hints, hint[0], hint[1]);
    MPI_Comm children = spawn (MPI_COMM_WORLD, (char *[]){ "child", args[1], NULL }, atoi (args[0]), hints);
    REQUIRE (meet (children, 0) == world_size + atoi (args[0]));
    finish ();
}

/* The second program runs in the directory `other`. */
CASE (spawn_multiple)
{
    MPI_Comm children;
    MPI_Info hints[] = { MPI_INFO_NULL, MPI_INFO_NULL };
    char **argvs[] = { (char *[]){ "child", NULL }, (char *[]){ "child", "MARK", NULL } };
    start ();
    MPI_Info_create (&hints[1]);
    MPI_Info_set (hints[1], "wdir", "other");
    MPI_Comm_spawn_multiple (2, (char *[]){ program, program }, argvs, (int[]){ 1, 2 }, hints, 0,
                             MPI_COMM_WORLD, &children, MPI_ERRCODES_IGNORE);
    REQUIRE (meet (children, 0) == world_size + 3);
    finish ();
}

/* Returns how many ranks of both sides share this one's node, and a window of memory there. */
static int share_memory (MPI_Comm other, int high)
{
    MPI_Comm both, node;
    MPI_Win window;
    MPI_Aint bytes;
    int *own, *first, unit, rank, size;
    MPI_Intercomm_merge (other, high, &both);
    MPI_Comm_split_type (both, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_rank (node, &rank);
    MPI_Comm_size (node, &size);
    MPI_Win_allocate_shared (sizeof (int), sizeof (int), MPI_INFO_NULL, node, &own, &window);
    *own = rank + 7;
    MPI_Win_fence (0, window);
    MPI_Win_shared_query (window, 0, &bytes, &unit, &first);
    REQUIRE (first[size - 1] == size + 6);
    MPI_Win_free (&window);
    MPI_Comm_free (&node);
    MPI_Comm_free (&both);
    MPI_Comm_disconnect (&other);
    return size;
}

/* near COUNT [MAP_BY]: parents and children each print how many of them share their node. */
CASE (near)
{
    MPI_Comm above;
    MPI_Info hints;
    start ();
    MPI_Comm_get_parent (&above);
    MPI_Info_create (&hints);
    if (args[0] && args[1])
        MPI_Info_set (hints, "map_by", args[1]);
    bool is_child = above != MPI_COMM_NULL;
    MPI_Comm other = is_child ? above : spawn (MPI_COMM_WORLD, (char *[]){ "near", NULL }, atoi (args[0]), hints);
    printf ("%d\n", share_memory (other, is_child));
    MPI_Finalize ();
}

/* The loader calls this before the constructors of any library. */
static double loaded;
static void note_loading (void) { loaded = now_ms (); }
__attribute__ ((used, section (".preinit_array"))) static void (*const at_loading) (void) = note_loading;

/* time_spawn ROUNDS: prints the mean milliseconds of a spawn of one rank with its disconnect, without
 * those that the child's libraries take before main. */
CASE (time_spawn)
{
    MPI_Comm other;
    double spent = 0, before_main = now_ms () - loaded;
    start ();
    MPI_Comm_get_parent (&other);
    if (other != MPI_COMM_NULL) {
        MPI_Send (&before_main, 1, MPI_DOUBLE, 0, 0, other);
        MPI_Comm_disconnect (&other);
    }
    for (int round = 0; args[0] && round < atoi (args[0]); round++) {
        double began = now_ms ();
        other = spawn (MPI_COMM_SELF, (char *[]){ "time_spawn", NULL }, 1, MPI_INFO_NULL);
        MPI_Recv (&before_main, 1, MPI_DOUBLE, 0, 0, other, MPI_STATUS_IGNORE);
        MPI_Comm_disconnect (&other);
        spent += now_ms () - began - before_main;
        /* mpirun refuses a spawn while the last child still holds its slot. */
        sleep_ms (200);
    }
    if (args[0])
        printf ("%.3f\n", spent / atoi (args[0]));
    MPI_Finalize ();
}

/* family ROUNDS DEPTH: each rank, on its own, spawns a line of descendants, again and again. */
CASE (family)
{
    MPI_Comm above;
    char depth[16];
    start ();
    sprintf (depth, "%d", atoi (args[1]) - 1);
    for (int round = 0; round < atoi (args[0]) && atoi (args[1]) > 0; round++)
        REQUIRE (meet (spawn (MPI_COMM_SELF, (char *[]){ "family", "1", depth, NULL }, 1, MPI_INFO_NULL), 0) == 2);
    printf ("depth %s\n", args[1]);
    MPI_Comm_get_parent (&above);
    if (above != MPI_COMM_NULL)
        meet (above, 1);
    MPI_Finalize ();
}

/* refused COUNT PROGRAM [HINT VALUE]: that spawn returns an error, and the next one works. */
CASE (refused)
{
    MPI_Comm children;
    MPI_Info hints;
    start ();
    MPI_Info_create (&hints);
    if (args[2])
        MPI_Info_set (hints, args[2], args[3]);
    MPI_Comm_set_errhandler (MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    REQUIRE (MPI_Comm_spawn (args[1], MPI_ARGV_NULL, atoi (args[0]), hints, 0, MPI_COMM_WORLD, &children,
                             MPI_ERRCODES_IGNORE) != MPI_SUCCESS);
    create_file ("refused");
    await_file ("go");
    meet (spawn (MPI_COMM_WORLD, (char *[]){ "child", NULL }, 1, MPI_INFO_NULL), 0);
    finish ();
}

/* Acts out one side of a connection:
 *   crash  dies    wait  for a message that never comes    leave  disconnects
 *   late   disconnects, and then prints and exits with 3 once the file `go` exists
 *   check  disconnects once `go` exists, and prints whether that failed
 */
static void play (const char *part, MPI_Comm other, const char *side, const char *other_side)
{
    int message;
    char path[64];
    sprintf (path, "%s.pid", side);
    FILE *file = fopen (path, "w");
    fprintf (file, "%d\n", getpid ());
    fclose (file);
    /* They meet through files: with a socket between them, Open MPI would notice a death itself. */
    sprintf (path, "%s.pid", other_side);
    await_file (path);
    if (strcmp (part, "crash") == 0)
        raise (SIGKILL);
    if (strcmp (part, "wait") == 0)
        MPI_Recv (&message, 1, MPI_INT, 0, 0, other, MPI_STATUS_IGNORE);
    if (strcmp (part, "check") == 0) {
        await_file ("go");
        MPI_Comm_set_errhandler (other, MPI_ERRORS_RETURN);
        MPI_Comm_set_errhandler (MPI_COMM_WORLD, MPI_ERRORS_RETURN);
        puts (MPI_Comm_disconnect (&other) == MPI_SUCCESS ? "no error" : "error");
    }
    else
        MPI_Comm_disconnect (&other);
    MPI_Finalize ();
    if (strcmp (part, "late") == 0) {
        await_file ("go");
        puts ("late output");
        exit (3);
    }
}

/* pair PARENT_PART CHILD_PART: the last rank spawns. */
CASE (pair)
{
    start ();
    if (world_rank < world_size - 1) {
        MPI_Finalize ();
        return;
    }
    play (args[0], spawn (MPI_COMM_SELF, (char *[]){ "half", args[1], NULL }, 1, MPI_INFO_NULL), "parent", "child");
}

CASE (half)
{
    start ();
    play (args[0], parent (), "child", "parent");
}

static MPI_Comm accept_on (MPI_Comm comm, const char *service)
{
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm other;
    if (world_rank == 0) {
        MPI_Open_port (MPI_INFO_NULL, port);
        MPI_Publish_name (service, MPI_INFO_NULL, port);
        create_file ("published");
    }
    MPI_Comm_accept (port, MPI_INFO_NULL, 0, comm, &other);
    return other;
}

static MPI_Comm connect_to (MPI_Comm comm, const char *service)
{
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm other;
    await_file ("published");
    MPI_Lookup_name (service, MPI_INFO_NULL, port);
    MPI_Comm_connect (port, MPI_INFO_NULL, 0, comm, &other);
    return other;
}

CASE (halves)
{
    MPI_Comm half;
    start ();
    int upper = world_rank >= world_size / 2;
    MPI_Comm_split (MPI_COMM_WORLD, upper, 0, &half);
    REQUIRE (meet ((upper ? connect_to : accept_on) (half, "a.b/c %s"), upper) == world_size);
    finish ();
}

/* separate server|client [PART]: without a part, rank 0 prints the size of both jobs together. */
CASE (separate)
{
    start ();
    int client = strcmp (args[0], "client") == 0;
    MPI_Comm other = (client ? connect_to : accept_on) (MPI_COMM_WORLD, "a.b/c %s");
    if (args[1])
        return play (args[1], other, args[0], client ? "server" : "client");
    int size = meet (other, client);
    if (world_rank == 0)
        printf ("%d\n", size);
    MPI_Finalize ();
}

/* serve CLIENTS: opens one port, lets them all queue up, and prints its size with each. */
CASE (serve)
{
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm other;
    start ();
    MPI_Open_port (MPI_INFO_NULL, port);
    MPI_Publish_name ("a.b/c %s", MPI_INFO_NULL, port);
    create_file ("published");
    await_file ("go");
    for (int i = 0; i < atoi (args[0]); i++) {
        MPI_Comm_accept (port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &other);
        printf ("%d\n", meet (other, 0));
    }
    MPI_Finalize ();
}

/* Each rank but the first connects to it by itself. */
CASE (queue)
{
    start ();
    MPI_Comm other;
    char port[MPI_MAX_PORT_NAME];
    if (world_rank == 0)
        MPI_Open_port (MPI_INFO_NULL, port);
    MPI_Bcast (port, sizeof (port), MPI_CHAR, 0, MPI_COMM_WORLD);
    for (int i = 0; i < (world_rank == 0 ? world_size - 1 : 1); i++) {
        (world_rank == 0 ? MPI_Comm_accept : MPI_Comm_connect) (port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other);
        REQUIRE (meet (other, world_rank > 0) == 2);
    }
    finish ();
}
