/* Plays flux-shell for one node, so that the plugin is tested where there is no Flux.
 *
 *   fake_shell PLUGIN RANKS PROGRAM [ARG...]
 *
 * It loads the plugin, goes through the shell's life cycle, and unloads it.
 * FLUX_JOB_TMPDIR must name a directory. The exit status is the highest of the ranks'.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/timerfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "flux_abi.h"

#define MAX 16

/* A timer is a watcher of a timerfd. */
struct flux_watcher { int fd; flux_watcher_f callback; void *arg; bool is_timer; };
struct shell_task { int rank, status; pid_t pid; };

static struct { const char *topic; flux_plugin_f callback; void *arg; } handlers[MAX];
static struct flux_watcher watchers[MAX];
static struct shell_task tasks[MAX], *current;
static int handler_count, watcher_count, task_count, references;
static char **command;

/* Stands for each handle that the plugin only passes back to us. */
static void *const opaque = &command;

static int json (char **out, const char *format, ...)
{
    va_list args;
    va_start (args, format);
    int length = vasprintf (out, format, args);
    va_end (args);
    return length < 0 ? -1 : 0;
}

int flux_plugin_set_name (flux_plugin_t *p, const char *name) { return strcmp (name, "pmix") ? -1 : 0; }
int flux_plugin_aux_set (flux_plugin_t *p, const char *name, void *value, flux_free_f f) { return 0; }
const char *flux_plugin_get_conf (flux_plugin_t *p) { return NULL; }
flux_shell_t *flux_plugin_get_shell (flux_plugin_t *p) { return opaque; }
flux_t *flux_shell_get_flux (flux_shell_t *s) { return opaque; }
flux_reactor_t *flux_get_reactor (flux_t *h) { return opaque; }
const struct taskmap *flux_shell_get_taskmap (flux_shell_t *s) { return opaque; }
flux_cmd_t *flux_shell_task_cmd (flux_shell_task_t *task) { return opaque; }
flux_shell_task_t *flux_shell_current_task (flux_shell_t *s) { return current; }
int flux_shell_get_hwloc_xml (flux_shell_t *s, const char **xml) { return -1; }
int flux_shell_add_completion_ref (flux_shell_t *s, const char *f, ...) { return ++references; }
int flux_shell_remove_completion_ref (flux_shell_t *s, const char *f, ...) { return --references; }
int flux_shell_service_register (flux_shell_t *s, const char *m, flux_msg_handler_f f, void *a) { return 0; }
const char *flux_attr_get (flux_t *h, const char *name) { return NULL; }
void flux_watcher_start (flux_watcher_t *w) { }
void flux_watcher_destroy (flux_watcher_t *w) { w->fd = -1; }

int flux_job_id_encode (flux_jobid_t id, const char *type, char *buffer, size_t size)
{
    return snprintf (buffer, size, "f2") < 0 ? -1 : 0;
}

/* A task's environment is ours at the time of its fork. */
void flux_cmd_unsetenv (flux_cmd_t *cmd, const char *name) { unsetenv (name); }

int flux_cmd_setenvf (flux_cmd_t *cmd, int overwrite, const char *name, const char *format, ...)
{
    char value[65536];
    va_list args;
    va_start (args, format);
    vsnprintf (value, sizeof (value), format, args);
    va_end (args);
    return setenv (name, value, overwrite);
}

int flux_plugin_add_handler (flux_plugin_t *p, const char *topic, flux_plugin_f callback, void *a)
{
    handlers[handler_count].topic = strdup (topic);
    handlers[handler_count].arg = a;
    handlers[handler_count++].callback = callback;
    return 0;
}

flux_watcher_t *flux_fd_watcher_create (flux_reactor_t *r, int fd, int e, flux_watcher_f f, void *a)
{
    watchers[watcher_count] = (struct flux_watcher){ fd, f, a };
    return &watchers[watcher_count++];
}

flux_watcher_t *flux_signal_watcher_create (flux_reactor_t *r, int signal, flux_watcher_f f, void *a)
{
    return flux_fd_watcher_create (r, -1, 0, f, a);
}

flux_watcher_t *flux_timer_watcher_create (flux_reactor_t *r, double after, double repeat, flux_watcher_f f, void *a)
{
    watchers[watcher_count] = (struct flux_watcher){ timerfd_create (CLOCK_MONOTONIC, TFD_CLOEXEC), f, a, true };
    return &watchers[watcher_count++];
}

void flux_timer_watcher_reset (flux_watcher_t *w, double after, double repeat)
{
    struct itimerspec once = { .it_value = { after, (long)((after - (long)after) * 1e9) | 1 } };
    timerfd_settime (w->fd, 0, &once, NULL);
}

void flux_watcher_stop (flux_watcher_t *w)
{
    timerfd_settime (w->fd, 0, &(struct itimerspec){ 0 }, NULL);
}

int flux_shell_getopt (flux_shell_t *s, const char *name, char **out)
{
    return strcmp (name, "mpi") ? 0 : json (out, "\"openmpi@5\"") + 1;
}

int flux_shell_setopt (flux_shell_t *s, const char *name, const char *value) { return 0; }

int flux_shell_get_info (flux_shell_t *s, char **out)
{
    return json (out,
                 "{\"jobid\":1,\"rank\":0,\"jobspec\":{\"tasks\":[{\"command\":[\"%s\"]}]},"
                 "\"R\":{\"execution\":{\"R_lite\":[{\"rank\":\"0\"}],\"nodelist\":[\"fake\"]}}}",
                 command[0]);
}

int flux_shell_get_rank_info (flux_shell_t *s, int rank, char **out)
{
    return json (out, "{\"resources\":{\"cores\":\"0\"}}");
}

int flux_shell_get_environ (flux_shell_t *s, char **out)
{
    return json (out, "{\"PATH\":\"%s\",\"FLUX_JOB_TMPDIR\":\"%s\",\"FLUX_JOB_ID\":\"f2\"}",
                 getenv ("PATH"), getenv ("FLUX_JOB_TMPDIR"));
}

int flux_shell_task_get_info (flux_shell_task_t *task, char **out)
{
    return json (out, "{\"rank\":%d,\"pid\":%d,\"wait_status\":%d}", task->rank, task->pid, task->status);
}

char *taskmap_encode (const struct taskmap *map, int flags)
{
    char *out;
    return json (&out, "[[0,1,%d,1]]", task_count) < 0 ? NULL : out;
}

void flux_shell_log (const char *component, int level, const char *file, int line,
                     const char *format, ...)
{
    va_list args;
    va_start (args, format);
    vwarnx (format, args);
    va_end (args);
}

void flux_shell_fatal (const char *component, const char *file, int line, int errnum, int code,
                       const char *format, ...)
{
    va_list args;
    va_start (args, format);
    verrx (code, format, args);
}

static void call (const char *topic, struct shell_task *task)
{
    current = task;
    for (int i = 0; i < handler_count; i++)
        if (!strcmp (handlers[i].topic, topic) && handlers[i].callback (opaque, topic, NULL, handlers[i].arg) < 0)
            errx (1, "%s failed", topic);
    current = NULL;
}

static void start_task (struct shell_task *task, const sigset_t *blocked)
{
    call ("task.init", task);
    if ((task->pid = fork ()) == 0) {
        sigprocmask (SIG_UNBLOCK, blocked, NULL);
        execvp (command[0], command);
        _exit (127);
    }
    references++;
    call ("task.fork", task);
}

static int reap_tasks (void)
{
    int worst = 0;
    for (struct shell_task *task = tasks; task < tasks + task_count; task++) {
        if (waitpid (task->pid, &task->status, WNOHANG) == task->pid) {
            int code = WIFEXITED (task->status) ? WEXITSTATUS (task->status) : 128 + WTERMSIG (task->status);
            worst = code > worst ? code : worst;
            call ("task.exit", task);
            references--;
        }
    }
    return worst;
}

static int run_reactor (int children)
{
    int worst = 0;
    while (references > 0) {
        struct signalfd_siginfo signal;
        struct pollfd fds[MAX + 1] = { { children, POLLIN } };
        for (int i = 0; i < watcher_count; i++)
            fds[i + 1] = (struct pollfd){ watchers[i].fd, POLLIN };
        if (poll (fds, watcher_count + 1, 60000) <= 0)
            errx (1, "nothing happens");
        for (int i = 0; i < watcher_count; i++) {
            if (fds[i + 1].revents && watchers[i].is_timer)
                flux_watcher_stop (&watchers[i]);
            if (fds[i + 1].revents)
                watchers[i].callback (opaque, &watchers[i], ABI_POLLIN, watchers[i].arg);
        }
        if (fds[0].revents && read (children, &signal, sizeof (signal)) > 0) {
            int code = reap_tasks ();
            worst = code > worst ? code : worst;
        }
    }
    return worst;
}

int main (int argc, char **argv)
{
    sigset_t children;
    if (argc < 4 || (task_count = atoi (argv[2])) > MAX || !getenv ("FLUX_JOB_TMPDIR"))
        errx (2, "usage: FLUX_JOB_TMPDIR=DIR fake_shell PLUGIN RANKS PROGRAM [ARG...]");
    /* Open MPI 4 starts as singletons without it. */
    setenv ("FLUX_JOB_ID", "f2", 1);
    command = argv + 3;
    signal (SIGPIPE, SIG_IGN);
    sigemptyset (&children);
    sigaddset (&children, SIGCHLD);
    sigprocmask (SIG_BLOCK, &children, NULL);

    void *plugin = dlopen (argv[1], RTLD_LAZY | RTLD_LOCAL);
    int (*init) (flux_plugin_t *) = plugin ? dlsym (plugin, "flux_plugin_init") : NULL;
    if (!init || init (opaque) < 0)
        errx (1, "cannot load the plugin: %s", dlerror ());
    call ("shell.init", NULL);
    for (int rank = 0; rank < task_count; rank++) {
        tasks[rank].rank = rank;
        start_task (&tasks[rank], &children);
    }
    call ("shell.start", NULL);
    int worst = run_reactor (signalfd (-1, &children, SFD_CLOEXEC));
    call ("shell.exit", NULL);
    for (int i = 0; i < watcher_count; i++)
        if (watchers[i].fd >= 0)
            errx (1, "a watcher outlives shell.exit");
    if (dlclose (plugin) != 0)
        errx (1, "%s", dlerror ());
    return worst;
}
