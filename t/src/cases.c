#include "cases.h"

#include <time.h>

static struct { const char *name; void (*run) (char **); } cases[128];
static int case_count;
char *program;

void add_case (const char *name, void (*run) (char **))
{
    REQUIRE (case_count < 128);
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void require (bool holds, const char *text, const char *file, int line)
{
    if (!holds) {
        fprintf (stderr, "FAILED %s:%d: %s\n", file, line, text);
        exit (99);
    }
}

void sleep_ms (int milliseconds)
{
    struct timespec left = { milliseconds / 1000, milliseconds % 1000 * 1000000L };
    while (nanosleep (&left, &left) < 0)
        ;
}

double now_ms (void)
{
    struct timespec now;
    clock_gettime (CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

void await_file (const char *path)
{
    for (int waited = 0; access (path, F_OK) < 0; waited += 10) {
        REQUIRE (waited < 60000);
        sleep_ms (10);
    }
}

void create_file (const char *path)
{
    FILE *file = fopen (path, "w");
    REQUIRE (file && fclose (file) == 0);
}

void linger (void)
{
    sleep_ms (60000);
    REQUIRE (!"still running");
}

void stamp (const char *path)
{
    struct timespec now;
    FILE *file = fopen (path, "w");
    clock_gettime (CLOCK_REALTIME, &now);
    REQUIRE (file && fprintf (file, "%ld%03ld\n", now.tv_sec, now.tv_nsec / 1000000) > 0);
    fclose (file);
}

int main (int argc, char **argv)
{
    program = argv[0];
    setlinebuf (stdout);
    for (int i = 0; argc > 1 && i < case_count; i++) {
        if (strcmp (argv[1], cases[i].name) == 0) {
            cases[i].run (argv + 2);
            return 0;
        }
    }
    fprintf (stderr, "%s: no such case\n", program);
    return 98;
}
