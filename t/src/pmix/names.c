/* The name service. */
#include "client.h"

static pmix_status_t publish (const char *key, pmix_data_range_t range, pmix_persistence_t lasting)
{
    pmix_info_t infos[] = { info (key, &self.rank, PMIX_UINT32), info (PMIX_RANGE, &range, PMIX_DATA_RANGE),
                            info (PMIX_PERSISTENCE, &lasting, PMIX_PERSIST) };
    return PMIx_Publish (infos, 3);
}

/* Waits for `seconds`, unless that is 0. */
static pmix_status_t look_up (const char *key, int seconds)
{
    pmix_info_t infos[] = { info (PMIX_WAIT, &(int){ 0 }, PMIX_INT), info (PMIX_TIMEOUT, &seconds, PMIX_INT) };
    pmix_pdata_t found = { 0 };
    strcpy (found.key, key);
    pmix_status_t status = PMIx_Lookup (&found, 1, seconds ? infos : NULL, seconds ? 2 : 0);
    REQUIRE (status != PMIX_SUCCESS || found.value.data.uint32 == found.proc.rank);
    return status;
}

/* For four ranks on two nodes. */
CASE (names)
{
    join ();
    if (self.rank == 3) {
        MUST (publish ("node", PMIX_RANGE_LOCAL, PMIX_PERSIST_APP));
        MUST (publish ("own", PMIX_RANGE_PROC_LOCAL, PMIX_PERSIST_APP));
        MUST (publish ("once", PMIX_RANGE_SESSION, PMIX_PERSIST_FIRST_READ));
        MUST (publish ("mortal", PMIX_RANGE_SESSION, PMIX_PERSIST_PROC));
        sleep_ms (200);
        MUST (publish ("job", PMIX_RANGE_NAMESPACE, PMIX_PERSIST_APP));
    }
    MUST (look_up ("job", 20));
    EXPECT (look_up ("node", 0), self.rank >= 2 ? PMIX_SUCCESS : PMIX_ERR_NOT_FOUND);
    EXPECT (look_up ("own", 0), self.rank == 3 ? PMIX_SUCCESS : PMIX_ERR_NOT_FOUND);
    if (self.rank == 0) {
        EXPECT (publish ("job", PMIX_RANGE_NAMESPACE, PMIX_PERSIST_APP), PMIX_ERR_EXISTS);
        EXPECT (PMIx_Unpublish ((char *[]){ "job", NULL }, NULL, 0), PMIX_ERR_NOT_FOUND);
        MUST (look_up ("once", 0));
        EXPECT (look_up ("once", 1), PMIX_ERR_TIMEOUT);
        MUST (look_up ("mortal", 0));
    }
    barrier ();
    if (self.rank == 3)
        MUST (PMIx_Unpublish ((char *[]){ "job", NULL }, NULL, 0));
    barrier ();
    EXPECT (look_up ("job", 0), PMIX_ERR_NOT_FOUND);
    for (int tries = 0; self.rank == 0 && look_up ("mortal", 0) == PMIX_SUCCESS; tries++) {
        REQUIRE (tries < 1000);
        sleep_ms (10);
    }
    MUST (PMIx_Finalize (NULL, 0));
    if (self.rank == 0)
        puts ("done");
}

/* offer: publishes `wide` and `port` for all jobs and `narrow` for its own, until the file `go` exists. */
CASE (offer)
{
    join ();
    MUST (publish ("narrow", PMIX_RANGE_NAMESPACE, PMIX_PERSIST_INDEF));
    MUST (publish ("wide", PMIX_RANGE_SESSION, PMIX_PERSIST_INDEF));
    pmix_info_t port = info ("port", "text", PMIX_STRING);
    MUST (PMIx_Publish (&port, 1));
    create_file ("published");
    await_file ("go");
    leave ();
}

/* seek KEY SECONDS */
CASE (seek)
{
    join ();
    create_file ("seeking");
    puts (look_up (args[0], atoi (args[1])) == PMIX_SUCCESS ? "found" : "missing");
    MUST (PMIx_Finalize (NULL, 0));
}

/* outlive: finds the name `port`, and asks for its publisher's data once the file `ended` exists. */
CASE (outlive)
{
    pmix_pdata_t found = { .key = "port" };
    pmix_value_t *value;
    join ();
    MUST (PMIx_Lookup (&found, 1, NULL, 0));
    create_file ("go");
    await_file ("ended");
    REQUIRE (PMIx_Get (&found.proc, "key", NULL, 0, &value) != PMIX_SUCCESS);
    leave ();
}
