/* Queries by ranks and by a tool, groups, and spawn without MPI. */
#include "client.h"

#include <pmix_tool.h>

static pmix_value_t *ask (const char *key, const char *job)
{
    pmix_info_t about = info (PMIX_NSPACE, job, PMIX_STRING), *results;
    pmix_query_t query = { (char *[]){ (char *)key, NULL }, job ? &about : NULL, job ? 1 : 0 };
    size_t count;
    MUST (PMIx_Query_info (&query, 1, &results, &count));
    REQUIRE (count == 1);
    return &results->value;
}

/* Prints each process of the first job that the server names. */
static void print_table (const char *key)
{
    char *job = strtok (ask (PMIX_QUERY_NAMESPACES, NULL)->data.string, ",");
    pmix_data_array_t *table = ask (key, job)->data.darray;
    for (pmix_proc_info_t *row = table->array; table->size-- > 0; row++) {
        REQUIRE (strcmp (row->proc.nspace, job) == 0 && *row->hostname);
        printf ("%u %d %s\n", row->proc.rank, row->pid, row->executable_name);
    }
}

/* table KEY: by the last rank. */
CASE (table)
{
    join ();
    barrier ();
    if (self.rank == job_size - 1)
        print_table (args[0]);
    leave ();
}

/* pset NAME: rank 0 prints all process sets, and the members of that one. Open MPI 6 finds those
 * by the query, and Open MPI 5 by each rank's key. */
CASE (pset)
{
    pmix_info_t named = info (PMIX_PSET_NAME, args[0], PMIX_STRING), *results;
    pmix_query_t query = { (char *[]){ PMIX_QUERY_PSET_MEMBERSHIP, NULL }, &named, 1 };
    size_t count;
    join ();
    if (self.rank == 0)
        printf ("%zu sets: %s\n", ask (PMIX_QUERY_NUM_PSETS, NULL)->data.size,
                ask (PMIX_QUERY_PSET_NAMES, NULL)->data.string);
    MUST (PMIx_Query_info (&query, 1, &results, &count));
    REQUIRE (count == 1);
    pmix_data_array_t *members = results->value.data.darray;
    for (pmix_proc_t *member = members->array; members->size-- > 0; member++) {
        pmix_value_t *name;
        MUST (PMIx_Get (member, PMIX_PSET_NAME, NULL, 0, &name));
        if (self.rank == 0)
            printf ("%u %s\n", member->rank, name->data.string);
    }
    leave ();
}

/* tool SERVER_PID */
CASE (tool)
{
    pmix_info_t server = info (PMIX_SERVER_PIDINFO, &(pid_t){ atoi (args[0]) }, PMIX_PID);
    MUST (PMIx_tool_init (&self, &server, 1));
    print_table (PMIX_QUERY_PROC_TABLE);
    MUST (PMIx_tool_finalize ());
}

/* Each rank prints the context ids of two groups of all ranks, under one name. */
CASE (groups)
{
    pmix_info_t with_id = info (PMIX_GROUP_ASSIGN_CONTEXT_ID, NULL, PMIX_BOOL), *results;
    size_t count;
    join ();
    pmix_proc_t all = peer (PMIX_RANK_WILDCARD);
    for (int round = 0; round < 2; round++) {
        MUST (PMIx_Group_construct ("group", &all, 1, &with_id, 1, &results, &count));
        for (size_t i = 0; i < count; i++)
            if (strcmp (results[i].key, PMIX_GROUP_CONTEXT_ID) == 0)
                printf ("%zu\n", results[i].value.data.size);
        MUST (PMIx_Group_destruct ("group", NULL, 0));
    }
    MUST (PMIx_Finalize (NULL, 0));
}

/* As Open MPI 6 does, each rank shares a number in each of two groups, and reads everyone's. */
CASE (group_info)
{
    join ();
    pmix_proc_t all = peer (PMIX_RANK_WILDCARD);
    for (size_t round = 0; round < 2; round++) {
        pmix_info_t own = info (PMIX_GROUP_LOCAL_CID, &(size_t){ 100 * round + self.rank }, PMIX_SIZE), *results;
        pmix_info_t directives[] = {
            info (PMIX_GROUP_ASSIGN_CONTEXT_ID, NULL, PMIX_BOOL),
            info (PMIX_GROUP_INFO, &(pmix_data_array_t){ PMIX_INFO, 1, &own }, PMIX_DATA_ARRAY),
        };
        size_t count, context = 0;
        directives[1].flags |= PMIX_INFO_REQD;
        MUST (PMIx_Group_construct (round ? "second" : "first", &all, 1, directives, 2, &results, &count));
        for (size_t i = 0; i < count; i++)
            if (strcmp (results[i].key, PMIX_GROUP_CONTEXT_ID) == 0)
                context = results[i].value.data.size;
        pmix_info_t in_group = info (PMIX_GROUP_CONTEXT_ID, &context, PMIX_SIZE);
        in_group.flags |= PMIX_INFO_QUALIFIER;
        for (pmix_rank_t rank = 0; rank < job_size; rank++) {
            pmix_proc_t member = peer (rank);
            pmix_value_t *number;
            MUST (PMIx_Get (&member, PMIX_GROUP_LOCAL_CID, &in_group, 1, &number));
            REQUIRE (number->type == PMIX_SIZE && number->data.size == 100 * round + rank);
        }
    }
    leave ();
}

/* beget [PROGRAM]: spawns `offspring`, and reads its data without connecting to it. */
CASE (beget)
{
    char *command = args[0] ? args[0] : program;
    pmix_app_t app = { .cmd = command, .argv = (char *[]){ command, "offspring", NULL }, .maxprocs = 1 };
    pmix_proc_t own, child = { .rank = 0 };
    join ();
    commit_pattern ("a", 10);
    MUST (PMIx_Spawn (NULL, 0, &app, 1, child.nspace));
    own = self;
    self = child;
    check_pattern (0, "a", 10, false);
    self = own;
    create_file ("read-by-parent");
    await_file ("read-by-child");
    leave ();
}

/* spawn_plain COUNT PROGRAM [ARG...]: rank 0 spawns a program that need not use PMIx. */
CASE (spawn_plain)
{
    pmix_app_t app = { .cmd = args[1], .argv = args + 1, .maxprocs = atoi (args[0]) };
    pmix_nspace_t child;
    join ();
    if (self.rank == 0)
        MUST (PMIx_Spawn (NULL, 0, &app, 1, child));
    leave ();
}

CASE (offspring)
{
    pmix_value_t *parent;
    join ();
    commit_pattern ("a", 10);
    pmix_proc_t job = peer (PMIX_RANK_WILDCARD);
    MUST (PMIx_Get (&job, PMIX_PARENT_ID, NULL, 0, &parent));
    MUST (PMIx_Get (&self, PMIX_PARENT_ID, NULL, 0, &parent));
    self = *parent->data.proc;
    check_pattern (0, "a", 10, false);
    create_file ("read-by-child");
    await_file ("read-by-parent");
    MUST (PMIx_Finalize (NULL, 0));
}

/* hand_down VARIABLE...: spawns two processes that print these, with its whole environment. */
CASE (hand_down)
{
    extern char **environ;
    pmix_nspace_t child;
    args[-1] = "printenv";
    pmix_app_t app = { .cmd = args[-1], .argv = args - 1, .env = environ, .maxprocs = 2 };
    join ();
    MUST (PMIx_Spawn (NULL, 0, &app, 1, child));
    leave ();
}
