/* What OpenPMIx's example tools ask, and job control. */
#include "client.h"

#include <pmix_tool.h>

static pmix_value_t *ask (const char *key, const char *qualifier, const char *value)
{
    pmix_info_t about = info (qualifier ? qualifier : "", value, PMIX_STRING), *results;
    pmix_query_t query = { (char *[]){ (char *)key, NULL }, qualifier ? &about : NULL, qualifier ? 1 : 0 };
    size_t count;
    MUST (PMIx_Query_info (&query, 1, &results, &count));
    REQUIRE (count == 1 && strcmp (results->key, key) == 0);
    return &results->value;
}

/* Returns all ranks of the server's job. */
static pmix_proc_t attach (const char *server_pid)
{
    pmix_info_t server = info (PMIX_SERVER_PIDINFO, &(pid_t){ atoi (server_pid) }, PMIX_PID);
    pmix_proc_t job = { .rank = PMIX_RANK_WILDCARD };
    MUST (PMIx_tool_init (&self, &server, 1));
    pmix_info_t *jobs = ask (PMIX_QUERY_NAMESPACE_INFO, NULL, NULL)->data.darray->array;
    pmix_info_t *fields = jobs->value.data.darray->array;
    REQUIRE (strcmp (fields->key, PMIX_NSPACE) == 0);
    strncpy (job.nspace, fields->value.data.string, PMIX_MAX_NSLEN);
    return job;
}

/* tool_asks SERVER_PID HOST: prints the job's size, and the URIs of this server and that host's. */
CASE (tool_asks)
{
    pmix_proc_t job = attach (args[0]);
    printf ("%u\n", ask (PMIX_JOB_SIZE, PMIX_NSPACE, job.nspace)->data.uint32);
    printf ("%s\n", ask (PMIX_SERVER_URI, NULL, NULL)->data.string);
    printf ("%s\n", ask (PMIX_SERVER_URI, PMIX_HOSTNAME, args[1])->data.string);
    MUST (PMIx_tool_finalize ());
}

/* tool_releases SERVER_PID */
CASE (tool_releases)
{
    pmix_proc_t job = attach (args[0]);
    pmix_info_t to[] = { info (PMIX_EVENT_CUSTOM_RANGE, &job, PMIX_PROC), info (PMIX_EVENT_NON_DEFAULT, NULL, PMIX_BOOL) };
    MUST (PMIx_Notify_event (PMIX_DEBUGGER_RELEASE, &self, PMIX_RANGE_CUSTOM, to, 2, NULL, NULL));
    MUST (PMIx_tool_finalize ());
}

/* tool_signals SERVER_PID RANK SIGNAL: prints the outcome. A rank of -1 stands for all. */
CASE (tool_signals)
{
    pmix_proc_t target = attach (args[0]);
    pmix_info_t signal = info (PMIX_JOB_CTRL_SIGNAL, &(int){ atoi (args[2]) }, PMIX_INT), *results = NULL;
    size_t count = 0;
    if (atoi (args[1]) >= 0)
        target.rank = atoi (args[1]);
    puts (PMIx_Error_string (PMIx_Job_control (&target, 1, &signal, 1, &results, &count)));
    MUST (PMIx_tool_finalize ());
}
