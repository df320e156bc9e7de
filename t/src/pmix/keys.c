/* Reading the keys that the host registers. */
#include "client.h"

#include <sched.h>

static void print_value (const pmix_value_t *value)
{
    switch (value->type) {
        case PMIX_STRING: printf (" %s", value->data.string); break;
        case PMIX_BOOL: printf (" %s", value->data.flag ? "true" : "false"); break;
        case PMIX_UINT16: printf (" %u", value->data.uint16); break;
        case PMIX_UINT64: printf (" %lu", value->data.uint64); break;
        case PMIX_PROC: printf (" rank-%u", value->data.proc->rank); break;
        case PMIX_DATA_ARRAY: printf (" %zu-of-%s", value->data.darray->size, PMIx_Data_type_string (value->data.darray->type)); break;
        case PMIX_UINT32:
        case PMIX_PROC_RANK: printf (" %u", value->data.uint32); break;
        default: printf (" type-%d", value->type);
    }
}

/* get job|self|RANK KEY...: each rank prints itself and the values, with "-" for none. */
CASE (get)
{
    join ();
    pmix_info_t optional = info (PMIX_OPTIONAL, NULL, PMIX_BOOL);
    pmix_proc_t about = strcmp (args[0], "job") == 0  ? peer (PMIX_RANK_WILDCARD)
                      : strcmp (args[0], "self") == 0 ? self
                                                      : peer (atoi (args[0]));
    printf ("%u", self.rank);
    for (char **key = args + 1; *key; key++) {
        pmix_value_t *value;
        if (PMIx_Get (&about, *key, &optional, 1, &value) == PMIX_SUCCESS)
            print_value (value);
        else
            printf (" -");
    }
    printf ("\n");
    MUST (PMIx_Finalize (NULL, 0));
}

/* The CPU set must be the kernel's, and the locality names a hardware thread only if it is one. */
CASE (binding)
{
    cpu_set_t bound, told;
    pmix_value_t *cpus, *locality;
    join ();
    pmix_info_t optional = info (PMIX_OPTIONAL, NULL, PMIX_BOOL);
    const char *levels = PMIx_Get (&self, PMIX_LOCALITY_STRING, &optional, 1, &locality) ? "" : locality->data.string;
    char all[32];
    sprintf (all, "0-%ld", sysconf (_SC_NPROCESSORS_ONLN) - 1);
    char *list = PMIx_Get (&self, PMIX_CPUSET, &optional, 1, &cpus) ? all : cpus->data.string;
    CPU_ZERO (&told);
    for (char *range = strtok (list, ","); range; range = strtok (NULL, ",")) {
        int last = atoi (strchr (range, '-') ? strchr (range, '-') + 1 : range);
        for (int cpu = atoi (range); cpu <= last; cpu++)
            CPU_SET (cpu, &told);
    }
    REQUIRE (sched_getaffinity (0, sizeof (bound), &bound) == 0 && CPU_EQUAL (&bound, &told));
    REQUIRE (!strpbrk (levels, "-,") && (CPU_COUNT (&bound) == 1) == !!strstr (levels, "HT"));
    leave ();
}

/* Each rank finds its own process id, as its neighbour on the node does. */
CASE (pids)
{
    pmix_value_t *value;
    char path[32];
    join ();
    sprintf (path, "pid.%d", getpid ());
    create_file (path);
    barrier ();
    for (uint32_t rank = 0; rank < job_size; rank++) {
        pmix_proc_t owner = peer (rank);
        MUST (PMIx_Get (&owner, PMIX_PROC_PID, NULL, 0, &value));
        sprintf (path, "pid.%d", value->data.pid);
        REQUIRE (access (path, F_OK) == 0 && (rank == self.rank) == (value->data.pid == getpid ()));
    }
    leave ();
}

/* Asks as MPICH does at start-up. Each rank prints the process mapping, and the ranks of each node. */
CASE (node_map)
{
    char *nodes, *node;
    pmix_value_t *value;
    join ();
    pmix_proc_t first = peer (0), job = peer (PMIX_RANK_WILDCARD), *peers;
    PMIx_Get (&first, PMIX_FABRIC_COORDINATES, NULL, 0, &value);
    MUST (PMIx_Get (&job, PMIX_ANL_MAP, NULL, 0, &value));
    MUST (PMIx_Resolve_nodes (self.nspace, &nodes));
    printf ("%s", value->data.string);
    for (size_t count; (node = strsep (&nodes, ","));) {
        MUST (PMIx_Resolve_peers (node, self.nspace, &peers, &count));
        for (size_t i = 0; i < count; i++)
            printf ("%c%u", i ? ',' : ' ', peers[i].rank);
    }
    printf ("\n");
    MUST (PMIx_Finalize (NULL, 0));
}

/* Prints the milliseconds that PMIx_Init takes, and the kilobytes in use at the peak. */
CASE (footprint)
{
    char line[256];
    double began = now_ms ();
    join ();
    printf ("%.1f", now_ms () - began);
    FILE *status = fopen ("/proc/self/status", "r");
    while (fgets (line, sizeof (line), status))
        if (strncmp (line, "VmHWM:", 6) == 0)
            printf (" %d\n", atoi (line + 6));
    MUST (PMIx_Finalize (NULL, 0));
}
