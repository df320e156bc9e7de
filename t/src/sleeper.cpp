// Waits in epoll_wait, below a frame of 4 MiB, for a minute. Fails if woken early.
#include <cstdio>
#include <sys/epoll.h>

namespace ocean {
template <typename T> struct Grid {
    __attribute__ ((noinline)) int settle (T)
    {
        volatile char cells[4 << 20];
        epoll_event event{};
        cells[0] = 0;
        std::fclose (std::fopen ("ready.0", "w"));
        return epoll_wait (epoll_create1 (0), &event, 1, 60000) + cells[0];
    }
};
}

int main ()
{
    return ocean::Grid<double> ().settle (1) < 0 ? 1 : 0;
}
