/* The rest of the shell's ABI, which a job that goes well on one node never calls. */
#include <err.h>

#define UNEXPECTED(name) __attribute__ ((weak)) void name (void) { errx (1, "the plugin called " #name); }

#include "abi_functions.h"
