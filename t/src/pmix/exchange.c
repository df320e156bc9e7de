/* Fences and direct modex. */
#include "client.h"

static pmix_info_t collect (void)
{
    return info (PMIX_COLLECT_DATA, NULL, PMIX_BOOL);
}

CASE (barrier)
{
    join ();
    leave ();
}

/* exchange BYTES */
CASE (exchange)
{
    pmix_info_t with_data = collect ();
    join ();
    commit_pattern ("a", atol (args[0]));
    MUST (PMIx_Fence (NULL, 0, &with_data, 1));
    for (uint32_t rank = 0; rank < job_size; rank++)
        check_pattern (rank, "a", atol (args[0]), true);
    leave ();
}

/* repeat ROUNDS BYTES [LATER]: so many fences of the same data. With LATER, what is put then must arrive. */
CASE (repeat)
{
    pmix_info_t with_data = collect ();
    join ();
    pmix_rank_t far = (self.rank + job_size / 2) % job_size;
    pmix_proc_t pair[] = { self, peer (far) };
    commit_pattern ("a", atol (args[1]));
    /* The ranks of a node differ in their keys, and one has a type that the plugin cannot read. */
    if (self.rank % 2)
        commit_pattern ("odd", 1);
    if (self.rank == 0)
        MUST (PMIx_Put (PMIX_GLOBAL, (pmix_key_t){ "real" }, &(pmix_value_t){ PMIX_DOUBLE, .data.dval = 1 }));
    for (int round = 0; round < atoi (args[0]); round++) {
        MUST (PMIx_Commit ());
        MUST (PMIx_Fence (NULL, 0, &with_data, 1));
    }
    check_pattern (far, "a", atol (args[1]), true);
    if (!args[2]) {
        leave ();
        return;
    }
    commit_pattern ("b", 8);
    MUST (PMIx_Fence (pair, 2, &with_data, 1));
    check_pattern (far, "b", 8, true);
    MUST (PMIx_Fence (NULL, 0, &with_data, 1));
    for (uint32_t rank = 0; rank < job_size; rank++)
        check_pattern (rank, "b", 8, true);
    leave ();
}

/* The last rank, on a node of its own, asks for no data in a fence that carries a changed value. */
CASE (abstain)
{
    pmix_info_t with_data = collect ();
    join ();
    commit_pattern ("a", 10);
    MUST (PMIx_Fence (NULL, 0, &with_data, 1));
    commit_pattern ("a", 20);
    /* libpmix may call such a fence an error. */
    PMIx_Fence (NULL, 0, &with_data, self.rank < job_size - 1);
    MUST (PMIx_Fence (NULL, 0, &with_data, 1));
    check_pattern ((self.rank + 1) % job_size, "a", 20, true);
    leave ();
}

/* Rank 1, on a node of its own, finalizes during a fence that carries a changed value, and comes back. */
CASE (abandon)
{
    pmix_info_t with_data = collect ();
    join ();
    commit_pattern ("a", 10);
    MUST (PMIx_Fence (NULL, 0, &with_data, 1));
    if (self.rank == 1) {
        MUST (PMIx_Fence_nb (NULL, 0, &with_data, 1, NULL, NULL));
        MUST (PMIx_Finalize (NULL, 0));
        create_file ("abandoned");
        await_file ("completed");
        join ();
    } else {
        await_file ("abandoned");
        commit_pattern ("a", 20);
        MUST (PMIx_Fence (NULL, 0, &with_data, 1));
        create_file ("completed");
    }
    /* libpmix would take a fence that names its members alike for the abandoned one, while that lasts. */
    MUST (PMIx_Fence ((pmix_proc_t[]){ peer (0), peer (1) }, 2, NULL, 0));
    MUST (PMIx_Fence (NULL, 0, &with_data, 1));
    check_pattern (0, "a", 20, true);
    leave ();
}

/* growth ROUNDS BYTES CHANGE: rank 0 prints the kB that its server gains over so many collecting fences. */
CASE (growth)
{
    pmix_info_t with_data = collect ();
    char path[32];
    long pages[2] = { 0 };
    join ();
    snprintf (path, sizeof path, "/proc/%d/statm", getppid ());
    for (int round = -100; round <= atoi (args[0]); round++) {
        if (round == -100 || atoi (args[2]))
            commit_pattern ("a", atol (args[1]) + (round & 1));
        MUST (PMIx_Fence (NULL, 0, &with_data, 1));
        if (round == 0 || round == atoi (args[0])) {
            FILE *file = fopen (path, "r");
            REQUIRE (file && fscanf (file, "%*d %ld", &pages[round > 0]) == 1 && fclose (file) == 0);
        }
    }
    if (self.rank == 0)
        printf ("%ld\n", (pages[1] - pages[0]) * getpagesize () / 1000);
    barrier ();
    MUST (PMIx_Finalize (NULL, 0));
}

static void count_fence (pmix_status_t status, void *finished)
{
    MUST (status);
    __atomic_add_fetch ((int *)finished, 1, __ATOMIC_SEQ_CST);
}

/* Each rank has two fences under way at once, one with each of its neighbours in a ring. */
CASE (ring_fences)
{
    pmix_info_t with_data = collect ();
    int finished = 0;
    join ();
    pmix_proc_t ring[] = { peer ((self.rank + job_size - 1) % job_size), self,
                           peer ((self.rank + 1) % job_size) };
    commit_pattern ("a", 100);
    MUST (PMIx_Fence_nb (ring, 2, &with_data, 1, count_fence, &finished));
    MUST (PMIx_Fence_nb (ring + 1, 2, &with_data, 1, count_fence, &finished));
    for (int waited = 0; __atomic_load_n (&finished, __ATOMIC_SEQ_CST) < 2; waited++) {
        REQUIRE (waited < 20000);
        sleep_ms (1);
    }
    check_pattern (ring[0].rank, "a", 100, true);
    check_pattern (ring[2].rank, "a", 100, true);
    leave ();
}

/* All but the last rank time out. The next fence must not count their first attempt. */
CASE (timeout)
{
    char path[32];
    pmix_info_t second = info (PMIX_TIMEOUT, &(int){ 1 }, PMIX_INT);
    join ();
    if (self.rank < job_size - 1) {
        EXPECT (PMIx_Fence (NULL, 0, &second, 1), PMIX_ERR_TIMEOUT);
        sprintf (path, "timed-out.%u", self.rank);
        create_file (path);
    }
    for (uint32_t rank = 0; rank < job_size - 1; rank++) {
        sprintf (path, "timed-out.%u", rank);
        await_file (path);
    }
    pmix_info_t with_data = collect ();
    commit_pattern ("a", 10);
    MUST (PMIx_Fence (NULL, 0, &with_data, 1));
    for (uint32_t rank = 0; rank < job_size; rank++)
        check_pattern (rank, "a", 10, true);
    leave ();
}

/* Rank 0 asks for each of two keys before the last rank has committed it. */
CASE (late_commits)
{
    join ();
    for (const char **key = (const char *[]){ "first", "second", NULL }; *key; key++) {
        if (self.rank == 0) {
            create_file (*key);
            check_pattern (job_size - 1, *key, 1000, false);
        }
        else if (self.rank == job_size - 1) {
            await_file (*key);
            sleep_ms (300);
            commit_pattern (*key, 1000);
        }
    }
    leave ();
}

/* Rank 1 commits a key and rank 2 none. Rank 0 asks once the script says that both are gone. */
CASE (get_from_ended)
{
    pmix_value_t *value;
    join ();
    if (self.rank == 1)
        commit_pattern ("a", 10);
    if (self.rank == 0) {
        pmix_proc_t with_key = peer (1), without = peer (2);
        EXPECT (PMIx_Get (&without, "a", NULL, 0, &value), PMIX_ERR_NOT_FOUND);
        await_file ("ended.1");
        check_pattern (1, "a", 10, false);
        EXPECT (PMIx_Get (&with_key, "b", NULL, 0, &value), PMIX_ERR_NOT_FOUND);
        puts ("done");
    }
    MUST (PMIx_Finalize (NULL, 0));
}

CASE (get_timeout)
{
    pmix_info_t second = info (PMIX_TIMEOUT, &(int){ 1 }, PMIX_INT);
    pmix_value_t *value;
    join ();
    pmix_proc_t last = peer (job_size - 1);
    if (self.rank == 0)
        EXPECT (PMIx_Get (&last, "never", &second, 1, &value), PMIX_ERR_TIMEOUT);
    leave ();
}

/* time_fences ROUNDS BYTES: rank 0 prints the mean milliseconds of a fence with that much data: until it has
 * the result itself, and until a barrier has shown that all ranks do. */
CASE (time_fences)
{
    size_t size = atol (args[1]);
    pmix_info_t with_data = info (PMIX_COLLECT_DATA, &(bool){ size > 0 }, PMIX_BOOL);
    double own = 0, all = 0;
    join ();
    for (int round = 0; round < atoi (args[0]); round++) {
        /* A byte more or less, as data that has not changed would not be sent. */
        if (size > 0)
            commit_pattern ("a", size + (atoi (args[0]) - 1 - round) % 2);
        barrier ();
        double began = now_ms ();
        MUST (PMIx_Fence (NULL, 0, &with_data, 1));
        own += now_ms () - began;
        barrier ();
        all += now_ms () - began;
    }
    if (size > 0)
        check_pattern ((self.rank + 1) % job_size, "a", size, true);
    if (self.rank == 0)
        printf ("%.3f %.3f\n", own / atoi (args[0]), all / atoi (args[0]));
    barrier ();
    MUST (PMIx_Finalize (NULL, 0));
}
