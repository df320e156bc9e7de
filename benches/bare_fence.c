/* The floor under any fence: Flux's own messages up and down the brokers' tree, with no PMIx.
 *
 *   bare_fence ROUNDS BYTES
 *
 * Run one task on every broker of an instance with the default topology. Rank 0 prints the mean
 * milliseconds, timed as the PMIx client times its fences.
 */
#include <err.h>
#include <flux/core.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define FANOUT 32

static flux_t *broker;
static uint32_t rank, size;
static char *data;

static void post (uint32_t to, size_t length)
{
    flux_future_t *sent = flux_rpc_raw (broker, "bare.step", data, length, to, FLUX_RPC_NORESPONSE);
    if (!sent)
        err (1, "flux_rpc_raw");
    flux_future_destroy (sent);
}

static size_t receive (void)
{
    size_t length = 0;
    const void *payload;
    flux_msg_t *message = flux_recv (broker, FLUX_MATCH_REQUEST, 0);
    if (!message || flux_request_decode_raw (message, NULL, &payload, &length) < 0)
        err (1, "flux_recv");
    flux_msg_destroy (message);
    return length;
}

static void fence (size_t length)
{
    uint32_t first = rank * FANOUT + 1, end = first + FANOUT < size ? first + FANOUT : size;
    for (uint32_t child = first; child < end; child++)
        length += receive ();
    if (rank > 0) {
        post ((rank - 1) / FANOUT, length);
        length = receive ();
    }
    for (uint32_t child = first; child < end; child++)
        post (child, length);
}

/* A message to a service that is not there yet would be lost. */
static void await_parent (void)
{
    char path[64];
    sprintf (path, "bare.%s.%u", getenv ("FLUX_JOB_ID"), rank);
    fclose (fopen (path, "w"));
    sprintf (path, "bare.%s.%u", getenv ("FLUX_JOB_ID"), rank > 0 ? (rank - 1) / FANOUT : 0);
    for (int tries = 0; access (path, F_OK) < 0; tries++, usleep (10000))
        if (tries == 6000)
            errx (1, "the parent never came");
}

static double now_ms (void)
{
    struct timespec now;
    clock_gettime (CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

int main (int argc, char **argv)
{
    if (argc != 3 || !(broker = flux_open (NULL, 0)) || flux_get_rank (broker, &rank) < 0
        || flux_get_size (broker, &size) < 0 || flux_future_get (flux_service_register (broker, "bare"), NULL) < 0)
        err (1, "usage: bare_fence ROUNDS BYTES, under Flux");
    int rounds = atoi (argv[1]);
    double own = 0, all = 0;
    data = calloc (size, atol (argv[2]) + 1);
    await_parent ();
    for (int round = 0; round < rounds; round++) {
        fence (0);
        double began = now_ms ();
        fence (atol (argv[2]));
        own += now_ms () - began;
        fence (0);
        all += now_ms () - began;
    }
    fence (0);
    if (rank == 0)
        printf ("%.3f %.3f\n", own / rounds, all / rounds);
    return 0;
}
