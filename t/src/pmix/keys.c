/* Reading the keys that the host registers. */
#include "client.h"

#include <sched.h>

static void print_value (const pmix_value_t *value)
{
    switch (value->type) {
        case PMIX_STRING: printf (" %s", value->data.string); break;
        case PMIX_BOOL: printf (" %s", value->data.flag ? "true" : "false"); break;
        case PMIX_UINT16: printf (" %u", value->data.uint16); break;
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

/* The CPU set must be the kernel's, and the locality must name as many hardware threads. */
CASE (binding)
{
    cpu_set_t bound, told;
    pmix_value_t *cpus, *locality;
    join ();
    MUST (PMIx_Get (&self, PMIX_CPUSET, NULL, 0, &cpus));
    MUST (PMIx_Get (&self, PMIX_LOCALITY_STRING, NULL, 0, &locality));
    CPU_ZERO (&told);
    for (char *range = strtok (cpus->data.string, ","); range; range = strtok (NULL, ",")) {
        int last = atoi (strchr (range, '-') ? strchr (range, '-') + 1 : range);
        for (int cpu = atoi (range); cpu <= last; cpu++)
            CPU_SET (cpu, &told);
    }
    REQUIRE (sched_getaffinity (0, sizeof (bound), &bound) == 0 && CPU_EQUAL (&bound, &told));
    char *threads = strstr (locality->data.string, "HT");
    REQUIRE (threads && (CPU_COUNT (&bound) > 1) == !!strpbrk (strtok (threads, ":"), "-,"));
    leave ();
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
