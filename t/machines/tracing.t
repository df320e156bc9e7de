#!/bin/bash
# shellcheck disable=SC2016,SC2034,SC2154

test_description='Stacks under Yama, hidepid and the limits on perf_event_open'

# shellcheck source=t/machines/lib.sh
. "$(dirname "$0")/lib.sh"

# Jobs have the queue's first node, which is this one.
launcher+=(--requires=host:node0)

test_expect_success 'build the cases for MPICH' 'build_hangs mpich mpicc.mpich && cp "$top/t/src/hang.py" .'

# reports PATTERN ARG...: the job says that unasked.
reports () {
    local status=0
    in_background "${eager[@]}" "${@:2}" && eventually grep -E "$1" err || status=$?
    id=$(running_job) && { "${as_guest[@]}" flux pmix stacks "$id" >shown 2>&1; cat shown; cancel_job; } && return $status
}

shows_stacks () {
    reports "rank 1 .*MPI_Waitall +$(place unsent)" -n2 ./mpich unsent && grep "case_unsent at $(place unsent)" shown &&
    reports "$(place python) in share_mesh" -n3 "$TEST_PYTHON" hang.py && grep "share_mesh at $(place python)" shown
}

test_expect_success 'Yama at 1, without perf_event_open as in Debian' '
    sysctl kernel.yama.ptrace_scope=1 kernel.perf_event_paranoid=3 && shows_stacks
'
# Flux itself reads the cgroup of a guest's shell in /proc, so its group is exempt.
test_expect_success 'Yama at 1 and hidepid, with perf_event_open as in RHEL' '
    sysctl kernel.perf_event_paranoid=2 && mount -o remount,hidepid=2,gid=$(id -g flux) /proc &&
    test_when_finished "mount -o remount,hidepid=0 /proc" && ! "${as_guest[@]}" test -e /proc/1 && shows_stacks &&
    run -n2 "$mpi" spawn 1 NONE && grep -x done out
'
test_expect_success 'Yama at 2: the job says why it is not watched' '
    sysctl kernel.yama.ptrace_scope=2 && test_when_finished "sysctl kernel.yama.ptrace_scope=1" &&
    for program in "./mpich unsent" "$TEST_PYTHON hang.py"; do
        reports "cannot watch this job for hangs: .*ptrace_scope is 2" -n3 $program && grep "ptrace_scope is 2" shown || return 1
    done
'

test_done
