#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='What a job that hangs or crashes says of itself'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

if ! test_have_prereq OMPI5; then
    skip_all="these cases are written for Open MPI 5"
    test_done
fi
# shellcheck source=t/hangs.sh
. "$top/t/hangs.sh"

# UCX's queues can be read only with its debugging data, which Debian strips.
pmls=(ob1)
if readelf -S "$(dirname "$(command -v mpicc)")/../lib/libucp.so.0" 2>/dev/null | grep -q debug_info; then
    pmls+=(ucx) && test_set_prereq UCX
fi
for pml in "${pmls[@]}"; do
    export OMPI_MCA_pml=$pml
    test_expect_success "over $pml, a wrong tag is named, with the peer as in the world and the name as text" '
        deadlocks -N2 -n4 "$mpi" wrong_tag && said "all 4 ranks wait for each other" &&
        said "^  rank 3 \(.*\) +MPI_Recv from rank 0, tag 42, halo %s[^[:cntrl:]]* +$(place wrong_tag) in case_wrong_tag$" &&
        said "^  ranks 0-2 +MPI_Barrier, MPI_COMM_WORLD "
    '
    test_expect_success "over $pml, a cycle is named" '
        deadlocks -N2 -n4 "$mpi" cycle && said "rank 1 .* from rank 2, tag 0, .*$(place cycle)" && said "rank 2 .* from rank 1,"
    '
    test_expect_success "over $pml, so are collectives that do not match" '
        deadlocks -N2 -n4 "$mpi" other_collective && said "rank 2 .*MPI_Barrier.*$(place other_collective)" &&
        said "ranks 0-1,3 +MPI_Allreduce"
    '
    test_expect_success "over $pml, so is a message that nobody sends" '
        deadlocks -N2 -n4 "$mpi" lost_message && said "rank 1 .*MPI_Waitall from rank 0, tag 7, .*$(place lost_message)"
    '
    test_expect_success "over $pml, a loop of all-reduces gets no report" '
        begins -N2 -n2 "$mpi" tight_loop && is_left_alone why_says "^healthy: ranks are communicating" && reported_nothing
    '
    test_expect_success "over $pml, nor does one huge transfer" '
        run "${eager[@]}" -o verbose -N2 -n2 "$mpi" huge_transfer && printed done && rounds_with_samples &&
        ! grep -E "deadlock|busy outside" err && { test $pml = ucx || reported_nothing; }
    '
done
test_expect_success UCX 'all queues of UCX are read' '
    deadlocks -n2 "$mpi" last_queue && said "rank 0 .* from rank 1, tag 331, " && said "rank 1 .* from rank 0, tag 331, "
'
export OMPI_MCA_pml=ob1

test_expect_success 'a cycle is found on a line where another rank waits for a busy one' '
    deadlocks -N2 -n4 "$mpi" hidden_cycle && said "2 ranks wait only for each other" && ! grep "rank [23] " err
'
test_expect_success 'a deadlock of all ranks is a stall too' '
    ends_with 1 "${eager[@]}" -o pmix.on-stall=end -N2 -n4 "$mpi" cycle && said "deadlock: " && said "pmix.on-stall is end"
'
[ "$(uname -m)" != x86_64 ] || test_set_prereq X86_64
test_expect_success X86_64 'roots that differ are shown' '
    deadlocks -n2 "$mpi" other_root bcast && said "rank 0 .* MPI_Bcast, root 1, " && said "rank 1 .* MPI_Bcast, root 0, " &&
    for call in reduce gather; do
        deadlocks -n2 "$mpi" other_root $call && grep -i "rank 0 .* MPI_$call, root 0, " err &&
        grep -i "rank 1 .* MPI_$call, root 1, " err || return 1
    done
'
test_expect_success 'an abort names its line, be it from MPI_Abort or an error' '
    ends_with 3 -N2 -n2 "$mpi" gives_up && said "^flux-pmix: rank 1 on .* aborted at $(place gives_up) in case_gives_up$" &&
    ! run -N2 -n2 "$mpi" truncated && said "rank 1 on .* aborted at $(place truncated) in case_truncated$"
'

test_expect_success 'sends that nobody receives are named' '
    deadlocks -N2 -n4 "$mpi" all_send && said "rank 2 .*MPI_Send to rank 3, tag 5, .*$(place all_send)"
'
test_expect_success 'so is a rank that is already in MPI_Finalize' '
    deadlocks -N2 -n4 "$mpi" early_finalize && said "rank 1 .* MPI_Finalize " && said "MPI_Barrier.*$(place early_finalize)"
'
test_expect_success 'Python ranks show their frames, and Fortran ranks their names' '
    deadlocks -N2 -n4 "$TEST_PYTHON" "$top/t/src/hang.py" && grep "$(place python) in share_mesh$" err &&
    OMPI_FC=gfortran mpifort -g "$top/t/src/hang.f90" -o hang && deadlocks -n2 ./hang &&
    said "rank 0 .*MPI_Recv from rank 1, tag 9, .*$(place fortran) in swap_halo$"
'
test_expect_success 'mpiexec gives the same report' '
    ! run_bare flux-pmix mpiexec --stall-warning "${watch}s" --on-deadlock end --oversubscribe -n 4 "$mpi" cycle &&
    said "rank 1 .* from rank 2, tag 0, .*$(place cycle)"
'
test_expect_success FLUX 'a deadlock is reported once and left running, and why agrees' '
    in_background "${eager[@]}" -N2 -n4 "$mpi" cycle && eventually said "is left running" &&
    why_says "^deadlock: " && grep "from rank 2.*$(place cycle)" why &&
    flux job wait-event -t 10 -p exec "$(running_job)" pmix.deadlock &&
    flux cancel "$(running_job)" && ! finished && said "deadlock: "
'
test_expect_success 'a rank that others wait for is named once, with its place' '
    begins -N2 -n4 "$mpi" busy_rank && eventually said "ranks 0,2-3 wait for rank 1, which is busy outside MPI" &&
    is_left_alone true && said "wait for rank 1" && said "may be harmless.*pmix.stall-warning" &&
    said "rank 1 .* outside MPI +cases.c:[0-9]+ in sleep_ms"
'
test_expect_success 'a rank that is stopped, or under a debugger, is no deadlock' '
    begins -N2 -n2 sh -c "echo \$\$ >pid.\$PMIX_RANK; exec $mpi tight_loop" && kill -STOP "$(cat pid.1)" &&
    eventually grep "the watch finds: cannot tell: rank 1 is stopped" err &&
    { timeout 30 strace -o /dev/null -p "$(cat pid.1)" & } && tracer=$! &&
    is_left_alone eval "kill $tracer; wait $tracer; kill -CONT $(cat pid.1)" && reported_nothing
'
test_expect_success 'where tracing is forbidden, that is said once' '
    (
        TEST_HOST=local launcher=(flux-pmix run)
        ! test_have_prereq ROOT || launcher=(setpriv --bounding-set -sys_ptrace --inh-caps -sys_ptrace "${launcher[@]}")
        begins -n2 "$mpi" busy_rank private && eventually said "cannot watch this job for hangs" && touch go && finished
    ) && said "cannot watch this job for hangs"
'
test_expect_success FLUX 'sampling cuts no write short, interrupts no call and restarts no time-out, with no PMIx' '
    rm -f go ready.* && id=$(flux submit -t 60s "$mpi" light_sleepers) && eventually test -e ready.0 &&
    eventually eval "flux-pmix stacks --threads $id >>stacks && test -e woken" && grep write_block stacks &&
    grep receive_word stacks && touch go && run_bare flux job attach "$id" && printed done
'
test_expect_success 'a crash is reported with its line, after what Open MPI says of it' '
    ends_with 139 -N2 -n4 "$mpi" bad_pointer && said "Signal: Segmentation fault" &&
    said "^flux-pmix: rank 3 on .* crashed at $(place bad_pointer) in case_bad_pointer$"
'
test_expect_success FLUX 'the commands take the id of a batch job' '
    rm -f ready.* && batch=$(flux batch -t 100s -N2 --output=/dev/null --wrap flux run -N2 -n4 "$mpi" halo) &&
    eventually test -e ready.3 && eventually eval "flux-pmix why --json $batch | jq -e \".verdict == \\\"deadlock\\\"\"" &&
    run_bare flux-pmix stacks "$batch" && grep "await_halo at halo.c" out &&
    run_bare flux-pmix ps "$batch" && grep -E "^0-3 +4 .* running$" out &&
    flux cancel "$batch" && flux job wait-event -t 60 "$batch" clean
'

test_done
