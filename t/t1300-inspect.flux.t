#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='ps, stacks and release'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

# submit ARG...: starts the job $id, whose ranks note their own process ids and their shells'.
submit () {
    rm -f go ready.* pid.* shell.* &&
    id=$(flux submit -t 100s -o mpi=openmpi@5 -o cpu-affinity=off "$@")
}
noting=(sh -c 'echo $PPID >shell.$PMIX_RANK; echo $$ >pid.$PMIX_RANK; exec "$@"' -)
are_ready () { test "$(find . -name 'ready.*' | wc -l)" = "$1"; }
# The commands ask Flux's list of jobs, which lags behind a job's eventlog.
end () { flux cancel "$id" && timeout 30 flux job list-ids --wait-state=inactive "$id" >/dev/null; }
asks () { run_bare flux-pmix "$@"; }
shows () { asks "$1" "$id" && grep -E -- "$2" out; }
line_of () { grep -n "$1" "$top/t/src/mpi/halo.c" | head -n 1 | cut -d: -f1; }

test_expect_success 'a job hangs inside MPI, under a wrapper script' '
    submit -N4 --tasks-per-node=2 "${noting[@]}" sh -c "$mpi halo; true" && eventually are_ready 8 &&
    eventually shows stacks "^0-6 +7 +MPI_Barrier$"
'
test_expect_success 'stacks merges the ranks, with files and lines, folds MPI, and marks the odd one' '
    eventually shows stacks "^7 +1 +MPI_Recv  <- odd one out, on $(hostname)" &&
    grep -E "^7 +1 +await_halo at halo.c:$(line_of MPI_Recv)$" out &&
    grep -E "^0-6 +7 +case_halo at halo.c:$(line_of MPI_Barrier)$" out &&
    grep -E "^0-7 +8 +main at" out && test "$(wc -l <out)" = 8
'
test_expect_success 'it gives full depth, all threads, some ranks, a picture and JSON' '
    asks stacks --full "$id" && grep __libc_start_main out && grep -E "ompi_|mca_|opal_" out &&
    asks stacks --threads "$id" && grep -E "^0-7 +8 +\(other threads\)" out &&
    asks stacks --ranks "[2-3, 7]" "$id" && grep -E "^2-3 +2 +MPI_Barrier" out && grep -E "^2-3,7 +3 +main" out &&
    asks stacks --dot "$id" && grep "label=\"MPI_Recv\", color=red" out && grep -- "-> n.*label=\"0-6\"" out &&
    asks stacks --json "$id" &&
    jq -e ".jobs[0].stacks | map([.ranks, .frames[-1].function]) | sort == [[\"0-6\", \"MPI_Barrier\"], [\"7\", \"MPI_Recv\"]]" out
'
test_expect_success 'ps gives the MPI processes, for an id in any form, on any node' '
    for form in dec f58 words dothex; do
        run_bare flux exec -r 3 flux-pmix ps "$(flux job id --to=$form "$id")" && grep -E "^0-7 +8 .* running$" out || return
    done &&
    asks ps --json "$id" && jq -e ".jobs[0].states[0].pids | length == 8" out &&
    test "$(jq ".jobs[0].states[0].pids[5].pid" out)" = "$(pgrep -P "$(cat pid.5)")"
'
test_expect_success 'with no id it lists the jobs that use PMIx' '
    asks ps && grep -E "^$(flux job id --to=f58plain "$id") +sh +8 " out && test "$(wc -l <out)" = 2
'
test_expect_success 'a node that is stuck is named, be it the first, and the others are shown' '
    for stuck in 2-3 0-1; do
        shell=$(cat "shell.${stuck%-*}") && kill -STOP "$shell" &&
        { asks stacks "$id"; status=$?; mv out stacks; asks ps "$id"; kill -CONT "$shell"; } &&
        test $status = 1 && grep -E "^7 +1 +MPI_Recv" stacks && grep -E " 6 .* running$" out &&
        grep "^no answer comes from ranks $stuck on " stacks && grep "^no answer comes from ranks $stuck on " out || return
    done
'
test_expect_success 'bad requests are refused with their causes' '
    ! asks ps nonsense_ && said "is not a job id" && ! asks ps 12345 && said "there is no job 12345" &&
    ! asks stacks -r 7-9 "$id" && said "has 8 ranks, so there is no rank 8-9" &&
    ! asks release "$id" && said "is not held" &&
    queued=$(flux submit -N4 true) && ! asks ps "$queued" && said "has not started yet" &&
    end && ! asks stacks "$id" && said "has ended" &&
    id=$(flux submit -t 60s sleep 60) && flux job wait-event -t 30 -p exec "$id" shell.start &&
    eventually shows stacks nanosleep && asks ps && test "$(wc -l <out)" = 1 && end
'
test_expect_success 'Flux keeps another user from asking' '
    submit -n1 "$client" slow 0 && eventually are_ready 1 &&
    ! FLUX_HANDLE_ROLEMASK=0x2 FLUX_HANDLE_USERID=54321 asks stacks "$id" && said "only its owner" && end
'
test_expect_success 'ps tells the states apart, and says who waits for whom' '
    submit -N2 -n4 sh -c "case \$PMIX_RANK in 2) exec sleep 60;; *) exec $client slow 3;; esac" &&
    eventually shows ps "^0-1 +2 .* waiting [0-9]+ s in a fence for ranks 2-3$" &&
    grep -E "^2 +1 .* not connected$" out && grep -E "^3 +1 .* running$" out && end &&
    submit -N2 -n3 sh -c "$mpi environment; test \$PMIX_RANK = 0 || exec sleep 60" &&
    eventually shows ps "^0 +1 .* ended: exited with code 0" && eventually shows ps "^1-2 +2 .* finalized$" && end
'
test_expect_success 'both show a child that runs inside, and ps one that is a Flux job' '
    submit -N1 -n1 --exclusive "$client" launch 1 1 sleep 60 &&
    eventually shows ps "^spawned job .*@1, in job $(flux job id --to=f58plain "$id"): 1 rank on" &&
    eventually shows stacks "nanosleep" && end &&
    submit -N1 -n1 -o pmix.spawn=job "$client" launch 1 1 sleep 60 &&
    eventually shows ps "^spawned job .*@1" && end
'
test_expect_success 'C++ is demangled, a huge frame is crossed, and a system call is not interrupted' '
    submit -n1 "$TEST_BUILD/sleeper" && eventually are_ready 1 &&
    eventually shows stacks "epoll_wait" && grep -E " ocean::Grid<double>::settle\(double\) at sleeper.cpp:" out &&
    grep " main at sleeper.cpp:" out && shows stacks epoll_wait && end
'
test_expect_success 'a stripped program that has since been deleted gets offsets' '
    strip -o stripped "$TEST_BUILD/sleeper" && submit -n1 ./stripped && eventually are_ready 1 && rm stripped &&
    eventually shows stacks "epoll_wait" && test "$(grep -c "stripped.*+0x" out)" -ge 2 && end
'
test_expect_success 'a sleeper built with -O0 gets no frames of calls that have returned' '
    submit -n1 "$TEST_BUILD/stale_frames" && eventually are_ready 1 && eventually shows stacks " rest at stale_frames.c" &&
    grep " main at stale_frames.c" out && ! grep -E "descend|prepare" out && end
'
test_expect_success 'the frames in Python and in C are of one moment' '
    submit -n1 "$TEST_PYTHON" "$top/t/src/phases.py" && eventually are_ready 1 &&
    for _ in $(seq 12); do
        shows stacks "<module> at phases.py" && ! { grep " shrink at" out && grep -iE "hmac|crypto" out; } &&
        ! { grep " digest at" out && grep -E "deflate|libz" out; } || return
    done && end
'
test_expect_success 'a rank that reads all the time is sampled, and no read is cut short' '
    submit -n1 "$mpi" large_reads && eventually are_ready 1 &&
    for _ in $(seq 20); do shows stacks case_large_reads || return; done && touch go && run_bare flux job attach "$id" && printed done
'
test_expect_success 'under gdb the program is shown, and under valgrind the reason' '
    submit -n2 -N1 sh -c "test \$PMIX_RANK = 0 || set -- gdb -batch -ex run --args; exec \"\$@\" $mpi halo" && eventually are_ready 2 &&
    eventually shows stacks "^1 +1 +await_halo at" && shows why "^cannot tell: rank 1 is stopped, or under a debugger" && end &&
    submit -n1 valgrind -q --tool=none "$mpi" light_sleepers && eventually are_ready 1 &&
    shows why "it runs under valgrind" && grep "^cannot tell: rank 0 could not" out && end
'
test_expect_success 'a command answers at once if the job ends meanwhile' '
    submit -N2 -n2 "$mpi" halo && eventually are_ready 2 &&
    { timeout 15 flux-pmix why "$id" 2>err & } && asker=$! && eventually pgrep -P "$(flux-pmix ps --json "$id" |
        jq ".jobs[0].states[0].pids[0].pid" | xargs ps -o ppid= -p | xargs)" -x flux-pmix &&
    end && test_expect_code 1 wait $asker && said "has ended"
'
test_expect_success 'a stopped rank stays stopped, and one that sleeps under a debugger is read' '
    submit -n2 -N1 "${noting[@]}" "$client" slow 0 && eventually are_ready 2 && kill -STOP "$(cat pid.0)" &&
    shows stacks "^0-1 +2 +main" && eventually grep "^State:.T" "/proc/$(cat pid.0)/status" && kill -CONT "$(cat pid.0)" &&
    { timeout 30 strace -o /dev/null -p "$(cat pid.1)" & } && tracer=$! &&
    eventually grep "^TracerPid:.[1-9]" "/proc/$(cat pid.1)/status" &&
    eventually shows stacks "^0-1 +2 +main" && kill $tracer && end
'
test_expect_success 'a job that is sampled over and over ends well' '
    submit -N2 -n4 "$client" slow 2 && eventually are_ready 4 &&
    for _ in $(seq 20); do asks stacks --threads "$id" >/dev/null || return; done &&
    touch go && run_bare flux job attach "$id" && printed done && test_must_be_empty err
'
test_expect_success 'ranks are held until released, with no stall warning' '
    submit -N2 -n4 -o pmix.hold -o pmix.stall-warning=300ms "$mpi" environment &&
    eventually shows ps "^0-3 +4 .* held$" && shows stacks "^0-3 +4 +MPI_Init" &&
    eventually has_logged "$id" "gdb -p [1-9].*flux pmix release" && ! grep waited note &&
    asks release "$id" && run_bare flux job attach "$id"
'
test_expect_success 'a stall warning points to the commands' '
    submit -N2 -n2 -o pmix.stall-warning=300ms "$client" slow 1 &&
    eventually has_logged "$id" "flux pmix ps .*flux pmix stacks " && end
'
test_expect_success 'pmix.stacks prints the tree before the time limit' '
    ! run_bare flux run -t 6s -o mpi=openmpi@5 -o pmix.stacks -N2 -n4 "$mpi" halo &&
    said " 0-2 +3 +MPI_Barrier$" && said " 3 +1 +MPI_Recv"
'

test_done
