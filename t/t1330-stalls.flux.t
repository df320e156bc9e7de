#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Jobs that stand still under any library, with no option'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=t/hangs.sh
. "$top/t/hangs.sh"

launcher=(flux run -t "${limit}s")
[ -z "${TEST_PYTORCH:-}" ] || test_set_prereq CONDA

# rank_1_is_in CALL CASE
rank_1_is_in () { said "^  rank 1 \(.*\) +$1 +$(place "$2") in case_$2$"; }

test_expect_success 'build the cases for MPICH, and for the stripped Open MPI 4 of Debian' '
    build_hangs mpich mpicc.mpich && build_hangs openmpi4 mpicc.openmpi
'
test_expect_success 'MPICH stalls in a call with its public name, with PMIx standing by or off' '
    for option in verbose=0 pmi=simple; do
        stalls -N2 -o $option ./mpich unsent && said "all 2 ranks have been" && rank_1_is_in MPI_Waitall unsent &&
        said "^  rank 0 \(.*\) +MPI_Barrier +stalls.c:" || return 1
    done
'
for program in ./mpich "$mpi"; do
    test_expect_success "with ${program##*/}, a loop of polls, a window, a file and an idle thread stall" '
        stalls -n2 "$program" polling && rank_1_is_in "MPI_Test, over and over" polling &&
        stalls -n2 "$program" second_thread && said "^  ranks 0-1 +MPI_Recv +$(place second_thread)" &&
        stalls -n2 "$program" lone_fence && rank_1_is_in MPI_Win_fence lone_fence &&
        stalls -n2 "$program" lone_resize && rank_1_is_in MPI_File_set_size lone_resize
    '
done
test_expect_success 'so does a loop of polls in Python' '
    stalls -n2 "$TEST_PYTHON" "$top/t/src/poll.py" && said "MPI_Test, over and over +$(place python_polls) "
'
test_expect_success INTEL_MPI 'so does Intel MPI, also as a job of one task' '
    intel=$TEST_INTEL_MPI && build_hangs intel gcc "-I$intel/include $intel/lib/libmpi.so.12 -Wl,-rpath,$intel/lib" &&
    (export I_MPI_ROOT=$intel FI_PROVIDER_PATH=$intel/lib FI_PROVIDER=tcp LD_LIBRARY_PATH=$intel/lib &&
    stalls -N2 ./intel unsent && rank_1_is_in MPI_Waitall unsent &&
    stalls -n1 ./intel from_itself && said "rank 0 has been in the same call for")
'
test_expect_success 'the stripped Open MPI 4 gets a deadlock through either PMI, and the line of an abort' '
    (export OMPI_MCA_btl=self,vader,tcp && for wrapper in "" env; do
        deadlocks -N2 -n4 $wrapper ./openmpi4 wrong_tag && said "rank 3 .*MPI_Recv from rank 0, tag 42, halo" || return 1
    done &&
    ! run -N2 ./openmpi4 truncated && said "aborted at $(place truncated) ")
'
test_expect_success OMPI5 'so does a stripped Open MPI 5' '
    mkdir stripped && for name in libmpi libopen-pal; do
        file=$(ldd "$mpi" | awk "/$name.so/ { print \$3 }") && strip -o "stripped/${file##*/}" "$file" || return 1
    done &&
    deadlocks -N2 -n4 env LD_LIBRARY_PATH="${file%/*}" sh -c "cd stripped && LD_PRELOAD=\$(echo ./lib*) exec $mpi wrong_tag" &&
    said "rank 3 .*MPI_Recv from rank 0, tag 42, halo"
'
test_expect_success OMPI5 'the ranks under the mpirun of a task are its workers, and never a deadlock' '
    stalls -n1 -o pmix.on-deadlock=end mpirun --allow-run-as-root --oversubscribe --host localhost:2 -n 2 "$mpi" unsent &&
    said "^  rank 0 \(.*\), worker 1 +MPI_Waitall +$(place unsent)"
'
test_expect_success CONDA 'so are those of torchrun, at the lines of the script' '
    (export GLOO_SOCKET_IFNAME=lo && limit=120 && cp "$top/t/src/stuck_training.py" . &&
    stalls -n1 "$TEST_PYTORCH/bin/torchrun" --standalone --local-addr=127.0.0.1 --nproc-per-node=3 stuck_training.py) &&
    said "^  rank 0 \(.*\), worker 1 +dist.recv +$(place torch_receive) in step$" &&
    said "^  rank 0 \(.*\), workers 0,2 +dist.all_reduce +$(place torch_sum) in step$"
'
test_expect_success 'a program without -g gets its function' '
    strip -g -o plain mpich && stalls -n2 ./plain unsent && said "MPI_Waitall +in case_unsent$"
'
test_expect_success 'a stall is told once, in the eventlog too, and the job is left running' '
    begins -n2 -o pmix.on-deadlock=end ./mpich second_thread && id=$(running_job) &&
    flux job wait-event -t 30 -p exec --format=json "$id" pmix.stalled | jq -r .context.text | grep "$(place second_thread)" &&
    flux job wait-event -t 30 -p exec "$id" pmix.unwatched && why_says "^stalled: all 2 ranks" &&
    test "$(flux-pmix why --json "$id" | jq -r .verdict)" = stalled &&
    eventually has_been_watched_since "$(rounds_with_samples)" && touch go && finished &&
    said "stalled: " && said "pmix.on-deadlock=end cannot end this job" && said "pmix.on-stall=end would end it"
'
test_expect_success 'the ranks that remain stall when a node has left' '
    stalls -N3 -o pmi=simple -o exit-timeout=none sh -c "test \$FLUX_TASK_RANK = 1 || exec ./mpich unsent" &&
    said "the 2 remaining ranks have been" && said "ranks 0,2 +MPI_Init"
'
for case in tight_loop slow_operator; do
    test_expect_success "under MPICH, $case gets no report" '
        begins -n2 -o pmix.on-deadlock=end -o pmix.on-stall=end ./mpich $case &&
        is_left_alone why_says ^healthy && reported_nothing
    '
done
test_expect_success 'without perf_event_open a stall is told with its doubt, and does not end the job' '
    run_bare "$TEST_BUILD/without_perf" flux start sh -c "id=\$(flux submit -t 40s -n2 ${eager[*]} -o pmix.on-stall=end ./mpich unsent) &&
        flux job wait-event -t 30 -p exec \$id pmix.stalled && flux-pmix why \$id && flux cancel \$id" &&
    grep "same calls at each look for 0.5 s.*tight loop" out && grep "rank 1 .* MPI_Waitall .*$(place unsent)" out
'
test_expect_success 'a job with such a library leaves its stacks at the time limit, and any other does not' '
    for option in verbose=0 pmi=simple; do
        ! run_bare flux run -t 4s -n2 -o $option ./mpich unsent && said " 1 +1 +case_unsent at $(place unsent)" || return 1
    done &&
    ! run_bare flux run -t 2s -n2 sleep 30 && ! grep pmix err
'
test_expect_success 'a job without one is never sampled, and why says so' '
    begins -N2 -o pmix.on-stall=end sh -c "touch ready.\$FLUX_TASK_RANK; timeout 30 sh -c \"until test -e go; do sleep 0.05; done\"
        ! pgrep -P \$PPID -x flux-pmix" &&
    why_says "^cannot tell: no rank has loaded" && sleep 1 && touch go && finished && ! grep "the watch" err
'
test_expect_success 'an option that cannot work says so, once' '
    for switch in stall-warning tracing; do
        run -N2 -o pmix.on-deadlock=end -o pmix.$switch=off true && said "on-deadlock=end has no effect, as pmix.$switch is off" || return 1
    done &&
    run -n1 -o pmix.on-stall=end -o pmix.tracing=off true && said "on-stall=end has no effect" &&
    run -n1 -o pmix.on-stall=soon true && said "not watched for hangs: pmix.on-stall cannot be"
'

test_done
