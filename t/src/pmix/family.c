/* What a job and those it spawns see of each other, wherever the children run. */
#include "client.h"

/* Runs a case of this program. Several ranks all go to the spawning rank's node. */
static void spawn_case (char *name, char *argument, int ranks, pmix_nspace_t child)
{
    pmix_app_t app = { .cmd = program, .argv = (char *[]){ program, name, argument, NULL }, .maxprocs = ranks };
    pmix_info_t here[] = { info (PMIX_HOST, "localhost", PMIX_STRING), info (PMIX_MAPBY, ":OVERSUBSCRIBE", PMIX_STRING) };
    MUST (PMIx_Spawn (ranks > 1 ? here : NULL, ranks > 1 ? 2 : 0, &app, 1, child));
}

/* Prints how many ranks this node has, of one job or of all. */
static void print_peers (const char *label, const char *job)
{
    pmix_proc_t *peers;
    size_t count;
    MUST (PMIx_Resolve_peers (NULL, job, &peers, &count));
    printf ("%s %zu\n", label, count);
}

/* A parent and a child of two ranks each count the ranks on their node. */
CASE (resolve)
{
    pmix_nspace_t child;
    join ();
    if (self.rank == 0) {
        spawn_case ("resolve_in_child", NULL, 2, child);
        print_peers ("parent: own", self.nspace);
        print_peers ("parent: child", child);
        print_peers ("parent: all", NULL);
        create_file ("parent-resolved");
    }
    await_file ("child-resolved");
    MUST (PMIx_Finalize (NULL, 0));
}

CASE (resolve_in_child)
{
    join ();
    await_file ("parent-resolved");
    if (self.rank == 0) {
        print_peers ("child: own", self.nspace);
        print_peers ("child: all", NULL);
        create_file ("child-resolved");
    }
    barrier ();
    MUST (PMIx_Finalize (NULL, 0));
}

/* A child of two ranks asks for the size of a job, and does not say which. */
CASE (child_size)
{
    pmix_nspace_t child;
    join ();
    spawn_case ("own_size", NULL, 2, child);
    await_file ("size-asked");
    MUST (PMIx_Finalize (NULL, 0));
}

CASE (own_size)
{
    pmix_query_t query = { .keys = (char *[]){ PMIX_JOB_SIZE, NULL } };
    pmix_info_t *results;
    size_t count;
    join ();
    MUST (PMIx_Query_info (&query, 1, &results, &count));
    printf ("%u\n", results->value.data.uint32);
    barrier ();
    create_file ("size-asked");
    MUST (PMIx_Finalize (NULL, 0));
}

/* A parent whose connect to its child has timed out outlives that child's failure. */
CASE (never_connected)
{
    pmix_proc_t both[2] = { [1].rank = PMIX_RANK_WILDCARD };
    pmix_info_t limit = info (PMIX_TIMEOUT, &(int){ 1 }, PMIX_INT);
    join ();
    both[0] = peer (PMIX_RANK_WILDCARD);
    spawn_case ("fail_on", "timed-out", 1, both[1].nspace);
    EXPECT (PMIx_Connect (both, 2, &limit, 1), PMIX_ERR_TIMEOUT);
    create_file ("timed-out");
    /* A job that was connected would be ended 3 s after the failure. */
    sleep_ms (5000);
    leave ();
}

/* fail_on FILE */
CASE (fail_on)
{
    join ();
    await_file (args[0]);
    exit (5);
}

static void note_end (size_t id, pmix_status_t code, const pmix_proc_t *source,
                      pmix_info_t *infos, size_t count, pmix_info_t *results, size_t nresults,
                      pmix_event_notification_cbfunc_fn_t done, void *data)
{
    char path[64];
    sprintf (path, "heard.%d", getpid ());
    create_file (path);
    done (PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, data);
}

static void await_an_end (const char *who)
{
    char path[64];
    REQUIRE (PMIx_Register_event_handler (&(pmix_status_t){ PMIX_EVENT_JOB_END }, 1, NULL, 0, note_end, NULL, NULL) >= 0);
    sprintf (path, "heard.%d", getpid ());
    await_file (path);
    printf ("%s %u heard\n", who, self.rank);
}

/* All of a family hear that one of its jobs has ended, though none has asked to. */
CASE (overhear)
{
    pmix_nspace_t child;
    join ();
    if (self.rank == 0) {
        spawn_case ("sibling", NULL, 1, child);
        await_file ("sibling-ready");
        spawn_case ("barrier", NULL, 1, child);
    }
    await_an_end ("parent");
    await_file ("sibling-heard");
    barrier ();
    MUST (PMIx_Finalize (NULL, 0));
}

CASE (sibling)
{
    join ();
    create_file ("sibling-ready");
    await_an_end ("sibling");
    create_file ("sibling-heard");
    MUST (PMIx_Finalize (NULL, 0));
}

/* A parent sends SIGUSR1 to its child. */
CASE (signal_child)
{
    pmix_proc_t child = { .rank = PMIX_RANK_WILDCARD };
    pmix_info_t signal = info (PMIX_JOB_CTRL_SIGNAL, &(int){ SIGUSR1 }, PMIX_INT), *results = NULL;
    size_t count = 0;
    join ();
    spawn_case ("await_signal", NULL, 1, child.nspace);
    await_file ("awaiting-signal");
    MUST (PMIx_Job_control (&child, 1, &signal, 1, &results, &count));
    await_file ("signalled");
    leave ();
}

static void note_signal (int number)
{
    create_file ("signalled");
}

CASE (await_signal)
{
    signal (SIGUSR1, note_signal);
    create_file ("awaiting-signal");
    await_file ("signalled");
}

/* Asks for a child next to each rank of this job, and prints the outcome. */
CASE (colocate)
{
    pmix_app_t app = { .cmd = "true", .argv = (char *[]){ "true", NULL }, .maxprocs = 1 };
    pmix_nspace_t child;
    join ();
    pmix_proc_t all = peer (PMIX_RANK_WILDCARD);
    pmix_info_t beside[] = { info ("pmix.colproc", &(pmix_data_array_t){ PMIX_PROC, 1, &all }, PMIX_DATA_ARRAY),
                             info ("pmix.colnum.proc", &(uint16_t){ 1 }, PMIX_UINT16) };
    puts (PMIx_Spawn (beside, 2, &app, 1, child) == PMIX_SUCCESS ? "started" : "refused");
    MUST (PMIx_Finalize (NULL, 0));
}
