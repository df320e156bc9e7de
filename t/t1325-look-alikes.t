#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Healthy jobs that look hung are never called a deadlock'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=t/hangs.sh
. "$top/t/hangs.sh"

for case in slow_operator slow_error_handler slow_signal_handler; do
    test_expect_success "$case runs within MPI, and gets no report" '
        begins -n2 -o pmix.on-deadlock=end "$mpi" $case &&
        is_left_alone eval "why_says ^healthy && { ! under_flux || grep \"in its own code, within MPI_Re\" why; }" &&
        reported_nothing
    '
done
test_expect_success 'a slow profiling layer is a busy rank' '
    begins -n2 -o pmix.on-deadlock=end "$mpi" slow_profiler && is_left_alone eventually said "rank 1 .* outside MPI +callbacks.c:[0-9]+ in work"
'
test_expect_success 'a nonblocking collective may release the ranks behind a receive' '
    begins -n4 -N2 -o pmix.on-deadlock=end "$mpi" background_barrier && is_left_alone eventually said "for rank 3, which is busy"
'
mkfifo file
for case in generalized_request slow_file "other_job accept" second_thread; do
    test_expect_success "$case may be seen to stall, and no more" '
        begins -n2 -o pmix.on-deadlock=end "$mpi" $case && is_left_alone true && ! grep "busy outside" err
    '
done
for case in passive_target server probing_worker "second_thread computes"; do
    test_expect_success "$case gets no report" '
        begins -n2 -o pmix.on-deadlock=end -o pmix.on-stall=end "$mpi" $case && is_left_alone true && reported_nothing
    '
done
test_expect_success 'ranks that wait for a job of their own making are not ended' '
    begins -n2 -o pmix.on-stall=end -o pmix.spawn=job "$mpi" other_job &&
    is_left_alone eventually said "They may be waiting for job .*, so the job is left running"
'

test_done
