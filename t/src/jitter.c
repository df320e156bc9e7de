/* A library to preload, which delays ranks, their hosts and brokers at random, as a busy machine would.
 * It brings out code and tests that count on one process being quicker than another.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <unistd.h>

static __typeof__ (epoll_wait) *real_epoll_wait;
static bool is_host;

static unsigned random_below (unsigned limit)
{
    unsigned number = 0;
    return getrandom (&number, sizeof number, 0) < 0 ? 1 : number % limit;
}

/* Most pauses are short, and one in four is up to six times as long. */
static void pause_once_in (unsigned calls, unsigned usual_ms)
{
    int error = errno;
    if (random_below (calls) == 0)
        usleep (1000 * random_below (random_below (4) ? usual_ms : 6 * usual_ms));
    errno = error;
}

static bool is_named (const char *start)
{
    return strncmp (program_invocation_short_name, start, strlen (start)) == 0;
}

__attribute__ ((constructor)) static void delay_start (void)
{
    real_epoll_wait = dlsym (RTLD_NEXT, "epoll_wait");
    is_host = is_named ("flux-shell") || is_named ("flux-pmix") || is_named ("flux-broker");
    if (is_host || is_named ("client") || is_named ("mpi"))
        pause_once_in (is_named ("flux-shell") ? 4 : 10, 400);
}

int epoll_wait (int poller, struct epoll_event *events, int most, int timeout)
{
    /* A tail call leaves no frame of ours, which would make a thread of MPI's pass for the program's. */
    if (!is_host)
        return real_epoll_wait (poller, events, most, timeout);
    int count = real_epoll_wait (poller, events, most, timeout);
    if (count > 0)
        pause_once_in (500, 100);
    return count;
}
