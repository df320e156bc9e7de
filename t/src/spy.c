/* A libpmix that passes everything on to the real one, and lets tests watch and disturb it.
 *
 *   SPY_LOG         a file to which each call of the teardown appends its name
 *   SPY_HANG        finalize makes the file "finalizing", and never returns
 *   SPY_SLOW_STORE  it takes its time over each key that the host stores, as a busy node would
 *   SPY_VERSION     the version that it claims on one node
 *   SPY_UNHOOKABLE  it passes for the library that holds the sockets, so the host finds none
 *   SPY_UNSEEN      it reports a connection that no socket has had
 *
 * The host's process does not have the job's environment, so the settings are compiled in.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pmix.h>
#include <pmix_server.h>
#include <stdio.h>
#include <sys/stat.h>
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
    close (creat ("finalizing", 0600));
    for (int i = 0; i < 120; i++)
        sleep (1);
    return PMIX_ERROR;
}
#endif

#ifdef SPY_SLOW_STORE
pmix_status_t PMIx_Store_internal (const pmix_proc_t *proc, const char key[], pmix_value_t *value)
{
    usleep (500000);
    return REAL (PMIx_Store_internal) (proc, key, value);
}
#endif

#ifdef SPY_VERSION
const char *PMIx_Get_version (void)
{
    /* Only the first node to ask is told this. */
    return mkdir ("spy-version-told", 0700) == 0 ? SPY_VERSION : REAL (PMIx_Get_version) ();
}
#endif

#ifdef SPY_UNHOOKABLE
pmix_status_t PMIx_server_setup_fork (const pmix_proc_t *proc, char ***env)
{
    return REAL (PMIx_server_setup_fork) (proc, env);
}
#endif

#ifdef SPY_UNSEEN
static pmix_server_module_t host;

pmix_status_t PMIx_server_init (pmix_server_module_t *module, pmix_info_t *infos, size_t count)
{
    host = *module;
    return REAL (PMIx_server_init) (module, infos, count);
}

pmix_status_t PMIx_server_register_client (const pmix_proc_t *proc, uid_t uid, gid_t gid, void *object,
                                           pmix_op_cbfunc_t done, void *data)
{
    host.client_connected2 (proc, NULL, NULL, 0, NULL, NULL);
    host.client_finalized (proc, NULL, NULL, NULL);
    return REAL (PMIx_server_register_client) (proc, uid, gid, object, done, data);
}
#endif
