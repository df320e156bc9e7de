/* Abort, log, clean-up and events. */
#include "client.h"

#define EVENT_CODE (PMIX_EXTERNAL_ERR_BASE - 1)

/* abort CODE MESSAGE: by the last rank, which then has something more to say. */
CASE (abort)
{
    join ();
    if (self.rank < job_size - 1)
        linger ();
    MUST (PMIx_Abort (atoi (args[0]), args[1], NULL, 0));
    puts ("last words");
}

/* log TEXT */
CASE (log)
{
    join ();
    pmix_info_t entries[] = { info (PMIX_LOG_STDERR, args[0], PMIX_STRING),
                              info (PMIX_LOG_STDOUT, "logged to stdout", PMIX_STRING) };
    if (self.rank == job_size - 1)
        MUST (PMIx_Log (entries, 2, NULL, 0));
    leave ();
}

/* cleanup FILE: makes the file, registers it for removal, and is killed. */
CASE (cleanup)
{
    pmix_info_t file = info (PMIX_REGISTER_CLEANUP, args[0], PMIX_STRING);
    pmix_info_t *results = NULL;
    size_t count = 0;
    join ();
    create_file (args[0]);
    MUST (PMIx_Job_control (NULL, 0, &file, 1, &results, &count));
    puts ("registered");
    raise (SIGKILL);
}

static void print_event (size_t id, pmix_status_t code, const pmix_proc_t *source,
                         pmix_info_t *infos, size_t count, pmix_info_t *results, size_t nresults,
                         pmix_event_notification_cbfunc_fn_t done, void *data)
{
    for (size_t i = 0; i < count && source->rank != self.rank; i++)
        if (strcmp (infos[i].key, PMIX_EVENT_TEXT_MESSAGE) == 0)
            printf ("%u heard %s from %u\n", self.rank, infos[i].value.data.string, source->rank);
    done (PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, data);
}

/* notify local|namespace|session|RANK TEXT: by rank 1. The others print what they hear. */
CASE (notify)
{
    pmix_status_t code = EVENT_CODE;
    join ();
    pmix_proc_t target = peer (atoi (args[0]));
    pmix_info_t infos[] = { info (PMIX_EVENT_TEXT_MESSAGE, args[1], PMIX_STRING),
                            info (PMIX_EVENT_CUSTOM_RANGE, &target, PMIX_PROC) };
    pmix_data_range_t range = strcmp (args[0], "local") == 0     ? PMIX_RANGE_LOCAL
                            : strcmp (args[0], "namespace") == 0 ? PMIX_RANGE_NAMESPACE
                            : strcmp (args[0], "session") == 0   ? PMIX_RANGE_SESSION
                                                                 : PMIX_RANGE_CUSTOM;
    REQUIRE (PMIx_Register_event_handler (&code, 1, NULL, 0, print_event, NULL, NULL) >= 0);
    barrier ();
    if (self.rank == 1)
        MUST (PMIx_Notify_event (code, &self, range, infos, 1 + (range == PMIX_RANGE_CUSTOM), NULL, NULL));
    /* These travel the event's path behind it, so it has been delivered when they are over. */
    barrier ();
    barrier ();
    leave ();
}
