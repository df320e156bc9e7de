/* Requests that cannot be met as they are asked. */
#include "client.h"

/* Each kind of request is refused with a required directive that nobody knows, and only then. */
CASE (required)
{
    pmix_info_t unknown = info ("pmix.unheard.of", NULL, PMIX_BOOL), *results;
    pmix_info_t second = info (PMIX_TIMEOUT, &(int){ 20 }, PMIX_INT);
    pmix_app_t app = { .cmd = "true", .argv = (char *[]){ "true", NULL }, .maxprocs = 1 };
    pmix_query_t query = { (char *[]){ PMIX_QUERY_NAMESPACES, NULL }, &unknown, 1 };
    pmix_pdata_t found = { .key = "name" };
    pmix_nspace_t child;
    pmix_value_t *value;
    size_t count;
    join ();
    pmix_proc_t all = peer (PMIX_RANK_WILDCARD), other = peer (1 - self.rank);
    MUST (PMIx_Fence (NULL, 0, &unknown, 1));
    unknown.flags = second.flags = PMIX_INFO_REQD;
    MUST (PMIx_Fence (NULL, 0, &second, 1));
    pmix_info_t name[] = { info ("name", "value", PMIX_STRING), unknown };
    EXPECT (PMIx_Fence (NULL, 0, &unknown, 1), PMIX_ERR_NOT_SUPPORTED);
    EXPECT (PMIx_Connect (&all, 1, &unknown, 1), PMIX_ERR_NOT_SUPPORTED);
    EXPECT (PMIx_Publish (name, 2), PMIX_ERR_NOT_SUPPORTED);
    EXPECT (PMIx_Lookup (&found, 1, &unknown, 1), PMIX_ERR_NOT_SUPPORTED);
    EXPECT (PMIx_Unpublish (NULL, &unknown, 1), PMIX_ERR_NOT_SUPPORTED);
    EXPECT (PMIx_Spawn (&unknown, 1, &app, 1, child), PMIX_ERR_NOT_SUPPORTED);
    EXPECT (PMIx_Query_info (&query, 1, &results, &count), PMIX_ERR_NOT_SUPPORTED);
    REQUIRE (PMIx_Get (&other, "key", &unknown, 1, &value) != PMIX_SUCCESS);
    leave ();
}

/* raw_spawn: an argument that is not UTF-8. */
CASE (raw_spawn)
{
    pmix_app_t app = { .cmd = "echo", .argv = (char *[]){ "echo", "caf\xe9", NULL }, .maxprocs = 1 };
    pmix_nspace_t child;
    join ();
    EXPECT (PMIx_Spawn (NULL, 0, &app, 1, child), PMIX_ERR_BAD_PARAM);
    leave ();
}

/* name_job NAMESPACE SECONDS: prints how a get, a get of its size and a connect with it end. */
CASE (name_job)
{
    pmix_info_t limit = info (PMIX_TIMEOUT, &(int){ atoi (args[1]) }, PMIX_INT);
    pmix_value_t *value;
    join ();
    pmix_proc_t both[] = { peer (0), peer (0) };
    strcpy (both[1].nspace, args[0]);
    puts (PMIx_Error_string (PMIx_Connect (both, 2, &limit, 1)));
    puts (PMIx_Error_string (PMIx_Get (&both[1], "key", &limit, 1, &value)));
    both[1].rank = PMIX_RANK_WILDCARD;
    puts (PMIx_Error_string (PMIx_Get (&both[1], PMIX_JOB_SIZE, &limit, 1, &value)));
    MUST (PMIx_Finalize (NULL, 0));
}
