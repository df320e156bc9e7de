/* Ranks that fail, dawdle or finish early. The last rank is the odd one. */
#include "client.h"

static bool is_last (void)
{
    return rank_from_environment () + 1 == (pmix_rank_t)atoi (getenv ("OMPI_COMM_WORLD_SIZE"));
}

/* Ends by exit code, or by signal if `how` is negative, and notes the time in the file `fault`. */
static void end (const char *how)
{
    stamp ("fault");
    if (atoi (how) < 0)
        raise (-atoi (how));
    _exit (atoi (how));
}

static void announce (const char *what)
{
    char path[64];
    sprintf (path, "%s.%u", what, rank_from_environment ());
    create_file (path);
}

static void await_others (const char *what)
{
    char path[64];
    for (pmix_rank_t rank = 0; rank < rank_from_environment (); rank++) {
        sprintf (path, "%s.%u", what, rank);
        await_file (path);
    }
}

static void ignore (pmix_status_t status, void *data)
{
}

/* fault WHEN HOW WAIT: the last rank ends once the others are about to wait for it.
 *   WHEN  before-init, connected, in-fence or finalized
 *   WAIT  fence, late-fence (once it has ended), get or nothing
 */
CASE (fault)
{
    pmix_value_t *value;
    if (is_last ()) {
        if (strcmp (args[0], "before-init") != 0)
            join ();
        await_others ("ready");
        if (strcmp (args[0], "in-fence") == 0) {
            pmix_proc_t pair[] = { peer (0), self }, job = peer (PMIX_RANK_WILDCARD);
            MUST (PMIx_Fence_nb (pair, 2, NULL, 0, ignore, NULL));
            /* The server answers in order, so it has seen the fence after this. */
            PMIx_Get (&job, "unknown", NULL, 0, &value);
        }
        if (strcmp (args[0], "finalized") == 0)
            MUST (PMIx_Finalize (NULL, 0));
        end (args[1]);
    }
    join ();
    announce ("ready");
    pmix_proc_t last = peer (job_size - 1);
    if (strcmp (args[2], "late-fence") == 0) {
        await_file ("fault");
        sleep_ms (100);
    }
    if (strstr (args[2], "fence")) {
        if (PMIx_Fence (NULL, 0, NULL, 0) != PMIX_SUCCESS) {
            puts ("the fence failed");
            linger ();
        }
    }
    else if (strcmp (args[2], "get") == 0)
        PMIx_Get (&last, "never", NULL, 0, &value);
    else
        linger ();
    puts ("carried on");
}

/* without_last: the last rank never connects. The others fence among themselves, slowly. */
CASE (without_last)
{
    if (is_last ())
        return;
    join ();
    pmix_proc_t others[job_size];
    for (uint32_t rank = 0; rank < job_size; rank++)
        others[rank] = peer (rank);
    sleep_ms (self.rank == 0 ? 2500 : 0);
    MUST (PMIx_Fence (others, job_size - 1, NULL, 0));
    MUST (PMIx_Finalize (NULL, 0));
    if (self.rank == 0)
        puts ("done");
}

/* All leave together, and none finalizes. */
CASE (no_finalize)
{
    join ();
    barrier ();
    if (self.rank == 0)
        puts ("done");
}

/* slow FIRST: the ranks from FIRST on reach the fence only once the file `go` exists. */
CASE (slow)
{
    join ();
    announce ("ready");
    if (self.rank >= (pmix_rank_t)atoi (args[0]))
        await_file ("go");
    leave ();
}

/* The last rank closes its first connection only when the others wait in a fence on their second. */
CASE (reconnect)
{
    join ();
    barrier ();
    if (is_last ()) {
        await_others ("again");
        sleep_ms (100);
    }
    MUST (PMIx_Finalize (NULL, 0));
    if (is_last ()) {
        sleep_ms (100);
        create_file ("last-came");
    }
    join ();
    announce ("again");
    barrier ();
    REQUIRE (access ("last-came", F_OK) == 0);
    leave ();
}

/* busy [eager]: fences until it is killed, with pauses unless it is eager. */
CASE (busy)
{
    pmix_info_t with_data = info (PMIX_COLLECT_DATA, NULL, PMIX_BOOL);
    join ();
    commit_pattern ("a", 1000);
    announce ("ready");
    for (double end = now_ms () + 60000; now_ms () < end;) {
        MUST (PMIx_Fence (NULL, 0, &with_data, 1));
        if (!args[0])
            sleep_ms (10);
    }
}

/* One of each request that the hook on the sockets reads; see scripts/capture-requests. */
CASE (conversation)
{
    pmix_status_t code = PMIX_ERR_PROC_ABORTED;
    pmix_info_t collect = info (PMIX_COLLECT_DATA, &(bool){ false }, PMIX_BOOL), *results;
    size_t count;
    join ();
    pmix_proc_t both[] = { peer (0), peer (1) };
    PMIx_Register_event_handler (&code, 1, NULL, 0, NULL, NULL, NULL);
    commit_pattern ("card", 8);
    MUST (PMIx_Fence (NULL, 0, &collect, 1));
    check_pattern (1 - self.rank, "card", 8, false);
    MUST (PMIx_Fence (both, 2, NULL, 0));
    MUST (PMIx_Connect (both, 2, NULL, 0));
    MUST (PMIx_Disconnect (both, 2, NULL, 0));
    MUST (PMIx_Group_construct ("pair", both, 2, NULL, 0, &results, &count));
    leave ();
}
