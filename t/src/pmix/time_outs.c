/* Every call that carries a PMIX_TIMEOUT. */
#include "client.h"

static pmix_status_t call (const char *name, int seconds)
{
    pmix_proc_t all = peer (PMIX_RANK_WILDCARD), last = peer (job_size - 1);
    pmix_info_t infos[] = { info (PMIX_TIMEOUT, &seconds, PMIX_INT), info (PMIX_WAIT, &(int){ 0 }, PMIX_INT) };
    pmix_info_t *results;
    pmix_value_t *value;
    size_t count;
    if (strcmp (name, "connect") == 0)
        return PMIx_Connect (&all, 1, infos, 1);
    if (strcmp (name, "disconnect") == 0)
        return PMIx_Disconnect (&all, 1, infos, 1);
    if (strcmp (name, "fence") == 0)
        return PMIx_Fence (&all, 1, infos, 1);
    if (strcmp (name, "group") == 0) {
        /* Without this, libpmix 4.2 takes a group of a whole job for one of this node alone. */
        infos[1] = info (PMIX_GROUP_ASSIGN_CONTEXT_ID, NULL, PMIX_BOOL);
        return PMIx_Group_construct ("timed", &all, 1, infos, 2, &results, &count);
    }
    if (strcmp (name, "get") == 0)
        return PMIx_Get (&last, "never", infos, 1, &value);
    return PMIx_Lookup (&(pmix_pdata_t){ .key = "never" }, 1, infos, 2);
}

/* time_out CALL...: the ranks of the first half of the job make each call alone, and give it up. */
CASE (time_out)
{
    join ();
    for (; self.rank < job_size / 2 && *args; args++) {
        pmix_status_t status = call (*args, 1);
        /* libpmix gives a get that has timed out as one that found nothing. */
        EXPECT (status == PMIX_ERR_NOT_FOUND ? PMIX_ERR_TIMEOUT : status, PMIX_ERR_TIMEOUT);
    }
    /* A second answer would come within this time. */
    sleep_ms (1200);
    if (self.rank == job_size / 2 - 1)
        create_file ("given-up");
    await_file ("given-up");
    leave ();
}

/* in_time CALL...: all ranks make each call in time, and then outlast its time-out. */
CASE (in_time)
{
    join ();
    barrier ();
    for (; *args; args++)
        MUST (call (*args, 4));
    sleep_ms (4200);
    leave ();
}

/* straggle CALL: the last rank makes the call only when the others' time-out has passed. */
CASE (straggle)
{
    join ();
    barrier ();
    sleep_ms (self.rank == job_size - 1 ? 2000 : 0);
    MUST (call (args[0], 1));
    leave ();
}

/* just_late CALL ROUNDS GROUP_SIZE: in groups of ranks, the last makes the call just as the time-out of the
 * others expires. The first half of a group is in the first half of the job. Each rank prints its round, its
 * group and its result, which must be that of all members. */
CASE (just_late)
{
    join ();
    int size = atoi (args[2]), half = job_size / 2, group = self.rank % half / (size / 2);
    pmix_proc_t members[size];
    for (int i = 0; i < size; i++)
        members[i] = peer (group * size / 2 + i % (size / 2) + i / (size / 2) * half);
    pmix_info_t timed[] = { info (PMIX_TIMEOUT, &(int){ 1 }, PMIX_INT), info (PMIX_COLLECT_DATA, NULL, PMIX_BOOL),
                            info (PMIX_GROUP_ASSIGN_CONTEXT_ID, NULL, PMIX_BOOL) };
    srand (self.rank);
    for (int round = 0; round < atoi (args[1]); round++) {
        char name[32];
        pmix_info_t *results;
        size_t count;
        snprintf (name, sizeof (name), "round%d.%d", round, group);
        commit_pattern (name, 8);
        barrier ();
        if (self.rank == members[size - 1].rank)
            usleep (997000 + rand () % 6000);
        bool is_fence = strcmp (args[0], "fence") == 0;
        pmix_status_t status = is_fence ? PMIx_Fence (members, size, timed, 2)
            : strcmp (args[0], "connect") == 0 ? PMIx_Connect (members, size, timed, 1)
                                               : PMIx_Group_construct (name, members, size, timed, 3, &results, &count);
        for (int i = 0; i < size && is_fence && status == PMIX_SUCCESS; i++)
            check_pattern (members[i].rank, name, 8, true);
        printf ("%s %s\n", name, PMIx_Error_string (status));
    }
    barrier ();
    MUST (PMIx_Finalize (NULL, 0));
}
