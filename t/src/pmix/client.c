#include "client.h"

pmix_proc_t self;
uint32_t job_size;

void expect (pmix_status_t got, pmix_status_t wanted, const char *call, const char *file, int line)
{
    if (got != wanted)
        fprintf (stderr, "rank %u got %s\n", self.rank, PMIx_Error_string (got));
    require (got == wanted, call, file, line);
}

void join (void)
{
    pmix_value_t *value;
    MUST (PMIx_Init (&self, NULL, 0));
    pmix_proc_t job = peer (PMIX_RANK_WILDCARD);
    MUST (PMIx_Get (&job, PMIX_JOB_SIZE, NULL, 0, &value));
    job_size = value->data.uint32;
}

void leave (void)
{
    barrier ();
    MUST (PMIx_Finalize (NULL, 0));
    if (self.rank == 0)
        puts ("done");
}

pmix_rank_t rank_from_environment (void)
{
    REQUIRE (getenv ("PMIX_RANK"));
    return atoi (getenv ("PMIX_RANK"));
}

pmix_proc_t peer (pmix_rank_t rank)
{
    pmix_proc_t proc = self;
    proc.rank = rank;
    return proc;
}

pmix_info_t info (const char *key, const void *value, pmix_data_type_t type)
{
    pmix_info_t made = { 0 };
    PMIx_Info_load (&made, key, value, type);
    return made;
}

void barrier (void)
{
    MUST (PMIx_Fence (NULL, 0, NULL, 0));
}

static char *pattern (pmix_rank_t rank, const char *key, size_t size)
{
    char *bytes = malloc (size);
    uint64_t state = rank + 1;
    for (const char *c = key; *c; c++)
        state = state * 131 + *c;
    for (size_t i = 0; i < size; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        bytes[i] = state >> 56;
    }
    return bytes;
}

void commit_pattern (const char *key, size_t size)
{
    pmix_value_t value = { PMIX_BYTE_OBJECT, .data.bo = { pattern (self.rank, key, size), size } };
    pmix_key_t padded = "";
    MUST (PMIx_Put (PMIX_GLOBAL, strcpy (padded, key), &value));
    MUST (PMIx_Commit ());
    free (value.data.bo.bytes);
}

void check_pattern (pmix_rank_t rank, const char *key, size_t size, bool without_fetching)
{
    pmix_proc_t owner = peer (rank);
    pmix_info_t immediate = info (PMIX_IMMEDIATE, &without_fetching, PMIX_BOOL);
    pmix_value_t *value;
    char *wanted = pattern (rank, key, size);
    MUST (PMIx_Get (&owner, key, &immediate, 1, &value));
    REQUIRE (value->data.bo.size == size && memcmp (value->data.bo.bytes, wanted, size) == 0);
    free (wanted);
}
