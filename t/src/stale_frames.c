/* Built with -O0. It sleeps in `rest`, whose variables still hold the frames of `prepare` and `descend`. */
#include <poll.h>
#include <stdio.h>

static void descend (int depth)
{
    volatile char room[256];
    room[0] = 0;
    if (depth > room[0])
        descend (depth - 1);
}

static void prepare (void)
{
    descend (4);
}

static void rest (void)
{
    volatile char unused[4096];
    unused[4095] = 0;
    poll (NULL, 0, 60000 + unused[4095]);
}

int main (void)
{
    fclose (fopen ("ready.0", "w"));
    prepare ();
    rest ();
}
