/* Healthy ranks that do something awkward. */
#include "client.h"

#include <dirent.h>
#include <sys/socket.h>
#include <sys/syscall.h>

static int descriptors_of_host (void)
{
    char path[64];
    int count = 0;
    sprintf (path, "/proc/%d/fd", getppid ());
    DIR *dir = opendir (path);
    while (readdir (dir))
        count++;
    closedir (dir);
    return count;
}

/* reconnect_often ROUNDS: the last rank closes each connection while the others wait in a fence on
 * their next. Rank 0 prints by how many descriptors its host has grown at the most.
 */
CASE (reconnect_often)
{
    char path[64];
    int first = 0, most = 0;
    for (int round = 0; round < atoi (args[0]); round++) {
        join ();
        sprintf (path, "entering.%d", round);
        if (self.rank == 0 && round > 0)
            create_file (path);
        barrier ();
        if (self.rank == 0) {
            int count = descriptors_of_host ();
            first = round == 0 ? count : first;
            most = count > most ? count : most;
        }
        sprintf (path, "entering.%d", round + 1);
        if (self.rank == job_size - 1 && round + 1 < atoi (args[0])) {
            await_file (path);
            sleep_ms (1);
        }
        MUST (PMIx_Finalize (NULL, 0));
    }
    if (self.rank == 0)
        printf ("%d\n", most - first);
}

static const char *held_until;

/* libpmix sends its greeting with this, so a rank can stop there as at a debugger's breakpoint. */
ssize_t send (int socket, const void *bytes, size_t size, int flags)
{
    if (held_until) {
        create_file ("held");
        await_file (held_until);
    }
    return syscall (SYS_sendto, socket, bytes, size, flags, NULL, 0);
}

/* held FILE: rank 0 is silent on its new connection until that file exists. The others connect
 * meanwhile, and say so in the file `passed`.
 */
CASE (held)
{
    if (rank_from_environment () == 0)
        held_until = args[0];
    else
        await_file ("held");
    join ();
    if (self.rank > 0)
        create_file ("passed");
    leave ();
}

/* flood COUNT: rank 0 raises that many events. */
CASE (flood)
{
    join ();
    for (int i = 0; self.rank == 0 && i < atoi (args[0]); i++)
        MUST (PMIx_Notify_event (PMIX_EXTERNAL_ERR_BASE - 1, &self, PMIX_RANGE_NAMESPACE, NULL, 0, NULL, NULL));
    leave ();
}

/* Rank 0 runs a PMIx program, which inherits its variables. */
CASE (double)
{
    char *command;
    join ();
    if (self.rank == 0)
        REQUIRE (asprintf (&command, "'%s' get job", program) > 0 && system (command) == 0);
    MUST (PMIx_Finalize (NULL, 0));
}
