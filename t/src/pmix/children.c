/* Spawn, as a plain PMIx client sees it. */
#include "client.h"

#include <semaphore.h>

#define MAX 8

static sem_t heard;

/* The end of any job of a family reaches all its ranks, so each picks out the child that it awaits.
 * That may end before PMIx_Spawn has returned its name.
 */
static struct end {
    pmix_nspace_t job;
    int status;
} ends[4096];
static size_t ends_heard;

static void note_end (size_t id, pmix_status_t code, const pmix_proc_t *source,
                      pmix_info_t *infos, size_t count, pmix_info_t *results, size_t nresults,
                      pmix_event_notification_cbfunc_fn_t done, void *data)
{
    struct end *end = &ends[ends_heard++ % 4096];
    for (size_t i = 0; i < count; i++)
        if (strcmp (infos[i].key, PMIX_EVENT_AFFECTED_PROC) == 0)
            strcpy (end->job, infos[i].value.data.proc->nspace);
        else if (strcmp (infos[i].key, PMIX_JOB_TERM_STATUS) == 0)
            end->status = infos[i].value.data.status;
    done (PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, data);
    sem_post (&heard);
}

static int await_end (const char *job)
{
    static size_t seen;
    struct end *end;
    do {
        while (sem_wait (&heard) != 0) {}
        end = &ends[seen++ % 4096];
    } while (strcmp (end->job, job) != 0);
    return end->status;
}

static void print_event (size_t id, pmix_status_t code, const pmix_proc_t *source,
                         pmix_info_t *infos, size_t count, pmix_info_t *results, size_t nresults,
                         pmix_event_notification_cbfunc_fn_t done, void *data)
{
    const char *name = code == PMIX_ERR_PROC_ABORTED_BY_SIG  ? "signal"
                     : code == PMIX_ERR_EXIT_NONZERO_TERM    ? "nonzero"
                                                             : "unfinalized";
    int status = 0;
    for (size_t i = 0; i < count; i++)
        if (strcmp (infos[i].key, PMIX_EXIT_CODE) == 0)
            status = infos[i].value.data.integer;
    printf ("%s %d\n", name, status);
    fflush (stdout);
    done (PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, data);
    sem_post (&heard);
}

static void listen_for (pmix_status_t *codes, size_t count, pmix_notification_fn_t handler)
{
    sem_init (&heard, 0, 0);
    REQUIRE (PMIx_Register_event_handler (codes, count, NULL, 0, handler, NULL, NULL) >= 0);
}

/* Reads [KEY=VALUE]... COUNT PROGRAM [ARG]... [: ...], and returns the number of programs. */
static size_t read_apps (char **words, pmix_app_t *apps)
{
    static pmix_info_t hints[MAX][MAX];
    size_t count = 0;
    for (; *words; count++) {
        pmix_app_t *app = &apps[count];
        for (; strchr (*words, '='); words++) {
            char *value = *words, *key = strsep (&value, "=");
            app->info = hints[count];
            app->info[app->ninfo++] = info (key, value, PMIX_STRING);
        }
        app->maxprocs = atoi (*words++);
        app->cmd = *(app->argv = words);
        while (*words && strcmp (*words, ":") != 0)
            words++;
        if (*words)
            *words++ = NULL;
    }
    return count;
}

/* launch ROUNDS APPS: rank 0, or with ALL set each rank, spawns and waits for the end, in turn. */
CASE (launch)
{
    pmix_app_t apps[MAX] = { 0 };
    pmix_info_t notify = info (PMIX_NOTIFY_COMPLETION, &(bool){ true }, PMIX_BOOL);
    pmix_nspace_t child;
    size_t count = read_apps (args + 1, apps);
    join ();
    listen_for (&(pmix_status_t){ PMIX_EVENT_JOB_END }, 1, note_end);
    for (int round = 0; round < atoi (args[0]) && (self.rank == 0 || getenv ("ALL")); round++) {
        if (PMIx_Spawn (&notify, 1, apps, count, child) != PMIX_SUCCESS)
            puts ("refused");
        else
            printf ("ended %d\n", await_end (child));
        fflush (stdout);
    }
    barrier ();
    MUST (PMIx_Finalize (NULL, 0));
}

/* locate APPS: rank 0 spawns, and each rank prints the child's size, nodes and ranks on each. */
CASE (locate)
{
    pmix_app_t apps[MAX] = { 0 };
    pmix_proc_t child = { .rank = PMIX_RANK_WILDCARD }, *peers;
    pmix_pdata_t found = { .key = "child" };
    pmix_value_t *size;
    char *nodes, *node;
    size_t count = read_apps (args, apps);
    join ();
    if (self.rank == 0) {
        MUST (PMIx_Spawn (NULL, 0, apps, count, child.nspace));
        pmix_info_t name = info ("child", child.nspace, PMIX_STRING);
        MUST (PMIx_Publish (&name, 1));
    }
    barrier ();
    MUST (PMIx_Lookup (&found, 1, NULL, 0));
    strcpy (child.nspace, found.value.data.string);
    MUST (PMIx_Resolve_nodes (child.nspace, &nodes));
    MUST (PMIx_Get (&child, PMIX_JOB_SIZE, NULL, 0, &size));
    printf ("%u:", size->data.uint32);
    while ((node = strsep (&nodes, ","))) {
        MUST (PMIx_Resolve_peers (node, child.nspace, &peers, &count));
        printf (" %zu", count);
    }
    puts ("");
    barrier ();
    create_file ("located");
    MUST (PMIx_Finalize (NULL, 0));
}

/* mourn STATUS: the last rank exits with that, or dies of that signal if it is negative. */
CASE (mourn)
{
    pmix_status_t codes[] = { PMIX_ERR_PROC_ABORTED_BY_SIG, PMIX_ERR_EXIT_NONZERO_TERM, PMIX_ERR_PROC_TERM_WO_SYNC };
    int status = atoi (args[0]);
    join ();
    listen_for (codes, 2 + (status == 0), print_event);
    barrier ();
    if (self.rank == job_size - 1)
        status < 0 ? raise (-status) : (_exit (status), 0);
    while (sem_wait (&heard) != 0) {}
    MUST (PMIx_Finalize (NULL, 0));
}

/* A parent that fences with a child which never connects. */
CASE (jilted)
{
    pmix_app_t app = { .cmd = "sleep", .argv = (char *[]){ "sleep", "1", NULL }, .maxprocs = 1 };
    pmix_proc_t both[2] = { [1].rank = 0 };
    join ();
    both[0] = self;
    MUST (PMIx_Spawn (NULL, 0, &app, 1, both[1].nspace));
    REQUIRE (PMIx_Fence (both, 2, NULL, 0) != PMIX_SUCCESS);
    exit (1);
}

/* beget_alone PROGRAM [ARG]...: spawns one rank, without the other ranks of this job. */
CASE (beget_alone)
{
    pmix_app_t app = { .cmd = args[0], .argv = args, .maxprocs = 1 };
    pmix_nspace_t child;
    join ();
    MUST (PMIx_Spawn (NULL, 0, &app, 1, child));
    MUST (PMIx_Finalize (NULL, 0));
}
