/* A libpmix that passes everything on to the real one, and lets tests watch and disturb it.
 *
 *   SPY_LOG    a file to which each call of the teardown appends its name
 *   SPY_HANG   if set, finalize never returns
 *
 * The host's process does not have the job's environment, so the settings are compiled in.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pmix.h>
#include <pmix_server.h>
#include <stdio.h>
#include <unistd.h>

#define REAL(function) ((__typeof__ (function) *)dlsym (RTLD_NEXT, #function))

#ifdef SPY_LOG
static void note (const char *call)
{
    FILE *log = fopen (SPY_LOG, "a");
    fprintf (log, "%s\n", call);
    fclose (log);
}

pmix_status_t PMIx_Deregister_event_handler (size_t id, pmix_op_cbfunc_t done, void *data)
{
    note ("handler");
    return REAL (PMIx_Deregister_event_handler) (id, done, data);
}

void PMIx_server_deregister_nspace (const pmix_nspace_t name, pmix_op_cbfunc_t done, void *data)
{
    note ("job");
    REAL (PMIx_server_deregister_nspace) (name, done, data);
}

pmix_status_t PMIx_server_finalize (void)
{
    note ("finalize");
    return REAL (PMIx_server_finalize) ();
}
#endif

#ifdef SPY_HANG
pmix_status_t PMIx_server_finalize (void)
{
    for (int i = 0; i < 120; i++)
        sleep (1);
    return PMIX_ERROR;
}
#endif
