/* The floor under mpiexec: a job that is submitted through Flux's API, and waited for.
 *
 *   bare_job JOBSPEC
 *
 * Like mpiexec's, the job is not validated, and is over with its finish event.
 */
#include <err.h>
#include <flux/core.h>
#include <string.h>

int main (int argc, char **argv)
{
    flux_t *broker = flux_open (NULL, 0);
    if (!broker || argc != 2)
        errx (1, "usage: bare_job JOBSPEC, in a Flux instance");

    flux_jobid_t id;
    flux_future_t *submitted = flux_job_submit (broker, argv[1], FLUX_JOB_URGENCY_DEFAULT, FLUX_JOB_NOVALIDATE);
    if (flux_job_submit_get_id (submitted, &id) < 0)
        err (1, "flux_job_submit");

    const char *event;
    flux_future_t *watch = flux_job_event_watch (broker, id, "eventlog", 0);
    while (flux_job_event_watch_get (watch, &event) == 0) {
        if (strstr (event, "\"finish\""))
            return strstr (event, "\"status\":0") ? 0 : 1;
        flux_future_reset (watch);
    }
    errx (1, "the job has not run");
}
