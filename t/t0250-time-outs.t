#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='A call with a PMIX_TIMEOUT is answered once'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

for library in "${libraries[@]}"; do
    # Groups need a client of the server's own series.
    test_expect_success "each call times out across nodes, with $library" '
        make -s -B -f "$top/t/src/Makefile" -o mpi client LIBPMIX="$library" &&
        rm -f given-up && succeeds -N2 -n4 ./client time_out connect disconnect fence group get lookup
    '
    test_expect_success "a fence or connect times out on one node, and a group waits for its local ranks, with $library" '
        rm -f given-up && succeeds -N1 -n2 ./client time_out connect fence && succeeds -N1 -n2 ./client straggle group
    '
    test_expect_success "a collective that completes leaves no timer running, with $library" '
        succeeds -N2 -n4 ./client in_time connect disconnect fence group
    '
done

test_done
