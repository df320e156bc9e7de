#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Failures explain themselves, and healthy jobs are left alone'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

ulimit -c 0
host='[^ ]+'
# A verdict counts the ranks that have arrived a moment later. The simulator holds it to the number.
some_were='(1 rank was|[23] ranks were)'
# Only Flux can run tasks that are independent.
advice=$(! under_flux || echo '; if the tasks are independent, give -o pmi=off')

# explains STATUS PATTERN ARG...: the job ends with one line of ours, long before an exit timer would
# have ended it. The simulator holds that to 2 s, which a busy machine cannot.
explains () {
    rm -f fault ready.* &&
    ends_with "$1" "${@:3}" && within 15000 fault &&
    said "rank [0-9]+ on " && said "$2$" && test_must_be_empty out
}

for library in "${libraries[@]}"; do
    for nodes in 1 2; do
        shape=(-N "$nodes" -o "pmix.library=$library")
        if under_flux; then shape+=(--tasks-per-node=$((4 / nodes))); else shape+=(-n4); fi
        test_expect_success "a crash before init, on $nodes node(s) with $library" '
            explains 139 "rank 3 on $host was killed by SIGSEGV before PMIx_Init; $some_were waiting for it" \
                "${shape[@]}" "$client" fault before-init -11 fence
        '
    done
    test_expect_success "a rank killed while others are in a fence, with $library" '
        explains 137 "rank 3 on $host was killed by SIGKILL without finalizing .*; $some_were waiting for it" \
            "${shape[@]}" "$client" fault connected -9 fence
    '
done
test_expect_success 'an exit with 0 before init' '
    explains 1 "rank 3 on $host exited with code 0 before PMIx_Init; $some_were waiting for it$advice" \
        -N4 -n4 "$client" fault before-init 0 fence
'
test_expect_success 'a rank killed in a fence' '
    explains 137 "rank 1 on $host was killed by SIGKILL in a fence; other ranks were still running" \
        -N2 -n2 "$client" fault in-fence -9 nothing
'

# killed_after_oom_kills COUNT WORDS: the job's cgroup has counted 3 kills as it starts, and COUNT as a rank is killed.
killed_after_oom_kills () {
    local launcher=(unshare --mount --cgroup sh -c 'mount --bind cgroup /sys/fs/cgroup && exec "$@"' - flux-pmix run)
    mkdir -p cgroup/memory && echo "oom_kill 3" | tee cgroup/memory.events cgroup/memory/memory.oom_control &&
    explains 137 "rank 1 on $host was killed by SIGKILL $2 finalizing .*" -n2 \
        sh -c 'test $PMIX_RANK = 0 || sed -i "s/3/$0/" cgroup/memory.events cgroup/memory/*; exec "$@"' "$1" \
        "$client" fault connected -9 fence
}
under_flux || test_expect_success ROOT 'the OOM killer is named, if it has struck during the job' '
    killed_after_oom_kills 4 ".probably by the OOM killer. without" && killed_after_oom_kills 3 without
'
test_expect_success 'an exit without finalizing, with nothing pending' '
    explains 3 "rank 3 on $host exited with code 3 without finalizing .*; other ranks were still running" \
        -N2 -n4 "$client" fault connected 3 nothing
'
test_expect_success 'a rank that finalized and left before a fence that needs it' '
    explains 1 "rank 1 on $host exited with code 0 after PMIx_Finalize; 1 rank was waiting for it$advice" \
        -N2 -n2 "$client" fault finalized 0 fence &&
    explains 1 "rank 1 on $host exited with code 0 after PMIx_Finalize; 1 rank was waiting for it$advice" \
        -N1 -n2 "$client" fault finalized 0 fence
'
test_expect_success 'a get from a failed rank, on another node and on the same' '
    explains 4 "rank 1 on $host exited with code 4 before PMIx_Init; .*" -N2 -n2 "$client" fault before-init 4 get &&
    explains 4 "rank 1 on $host exited with code 4 before PMIx_Init; .*" -N1 -n2 "$client" fault before-init 4 get
'
test_expect_success 'a program that dies inside a script that runs on' '
    explains 1 "rank 1 on $host closed its PMIx connection without finalizing .*" \
        -N2 -n2 sh -c "$client fault connected 5 fence; exec sleep 60"
'
test_expect_success 'Open MPI: a crash before MPI_Init, and a missing MPI_Finalize' '
    ends_with 139 -N2 -n4 "$mpi" crash_early 2 && said "rank 2 on $host was killed by SIGSEGV before PMIx_Init" &&
    ends_with 1 -N2 -n4 "$mpi" skip_finalize && said "rank 3 on $host exited with code 0 without finalizing"
'
test_expect_success 'Open MPI: a rank that stops is named, and not a peer that dies of it' '
    for _ in 1 2 3 4; do
        ! run -N2 -n4 "$mpi" stops && said "rank [0-9]+ on " && said "rank 2 on $host exited with code 0 without finalizing" || return 1
    done
'
test_expect_success 'a lost shell, whose directory in memory is gone after the next job' '
    rm -f ready.* && in_background -N3 -n3 sh -c "echo \$PPID \$OMPI_MCA_btl_sm_backing_directory >shell.\$PMIX_RANK
        exec $client slow 2" &&
    eventually test -e ready.0 -a -e ready.1 -a -e ready.2 &&
    read -r shell shm_dir <shell.2 && date +%s%3N >fault && kill -KILL $shell &&
    ! finished && within 15000 fault &&
    said "rank 2 on $host was lost with its shell or broker; $some_were waiting for it" &&
    run -n1 true && eventually absent "$shm_dir" && touch go
'

test_expect_success 'ranks, and what they have started, do not outlive a killed shell' '
    rm -f pids.* && in_background -N2 -n2 sh -c "sleep 50 & echo \$PPID \$\$ \$! >new.\$\$; mv new.\$\$ pids.\$PMIX_RANK; wait" &&
    eventually test -e pids.0 -a -e pids.1 && read -r shell rank child <pids.1 && kill -KILL "$shell" &&
    eventually gone "$rank" "$child" && { ! under_flux || flux cancel "$(flux job last)"; } && ! finished
'

test_expect_success 'ranks that never use PMIx may end when they like' '
    run -N2 -n2 sh -c "test \$PMIX_RANK = 0 || exit 0; sleep 2.5; echo done" && printed done && test_must_be_empty err
'
test_expect_success 'so may one that no fence needs' '
    succeeds -N2 -n4 "$client" without_last
'
test_expect_success 'ranks that all leave without finalizing' '
    succeeds -N2 -n4 "$client" no_finalize
'
test_expect_success 'a script that runs two MPI programs in turn' '
    run -N2 -n4 sh -c "$mpi layout && sleep \$PMIX_RANK && $mpi layout" &&
    printed "2 2 2 2" "2 2 2 2" && test_must_be_empty err
'
test_expect_success 'a fence waits for a rank that is between two connections' '
    succeeds -N1 -n2 "$client" reconnect
'
test_expect_success 'a slow fence gets one warning that names the missing, and then completes' '
    rm -f go && in_background -N4 -n8 -o pmix.stall-warning=2s "$client" slow 3 &&
    eventually grep -q waited err && sleep 2.5 && touch go && finished && printed done &&
    said "a fence has waited [2-9] s for ranks 3-7 on [^ ]*\[1-3\][^ ]* \(5 of 8 ranks, on 3 of 4 nodes\); ranks 0-2 wait in it" &&
    said "where the ranks are" && test "$(wc -l <err)" = 2
'
test_expect_success 'the warning tells start-up from MPI_Finalize, and who waits in it' '
    for call in init finalize; do
        rm -f go && in_background -N2 -n3 -o pmix.stall-warning=3s "$mpi" lag $call &&
        eventually grep -q waited err && touch go && finished && printed done &&
        grep -iE "MPI_$call\)? has waited [3-9] s for rank 2 on .*; ranks 0-1 wait in it" err || return 1
    done
'
for library in "${libraries[@]}"; do
    test_expect_success "a second MPI process of a rank fails at once with the cause, and the rank goes on, with $library" '
        make -s -B -f "$top/t/src/Makefile" -o mpi client LIBPMIX="$library" &&
        gcc -xc -shared /dev/null -o libmpi-stand-in.so &&
        run -N2 -n2 "$mpi" helper "LD_PRELOAD=./libmpi-stand-in.so ./client barrier" && printed "not helped" done &&
        said "a second process has called MPI_Init as rank 0 on $host, and fails" && said "PMIx_Init"
    '
done
test_expect_success 'so does one of Open MPI, as often as it is tried' '
    run -N2 -n2 "$mpi" helper "$mpi layout || $mpi layout" && printed "not helped" done && said "a second process"
'
test_expect_success 'a second process that uses only PMIx is served, as under mpirun, and named' '
    run -N1 -n2 "$client" double && said "a second process has connected as rank 0 on"
'
test_expect_success 'a rank that is killed while talking is blamed, not a neighbour that aborts over it' '
    for _ in $(seq 6); do
        ends_with 137 -N4 -n4 "$mpi" killed_talking && said "rank 3 on $host was killed by SIGKILL" || return 1
    done
'

# The variable that makes libpmix pack as a debug build does is the host's, not the job's.
as_debug_build () {
    local inner=("${launcher[@]}")
    ! under_flux || local launcher=(flux start "${inner[@]}")
    PMIX_MCA_bfrops_base_default_type=2 "$@"
}
test_expect_success 'a debug build of libpmix has its hangs found, and its jobs left alone' '
    as_debug_build ends_with 139 -n2 "$client" fault before-init -11 fence &&
    said "rank 1 on $host was killed by SIGSEGV before PMIx_Init; 1 rank was waiting for it" &&
    as_debug_build succeeds -n2 "$client" reconnect
'
test_expect_success 'when the hook loses track, the warning says what is lost, and no fence lacks a rank' '
    spy blind.so -DSPY_UNSEEN && blind=(-o "pmix.library=$PWD/blind.so") &&
    run -n2 "${blind[@]}" "$client" exchange 10 && printed done && said . && said "a wait is reported or ended only" &&
    for shape in "-N1 -n2" "-N2 -n4"; do
        rm -f fault ready.* && ends_with 137 $shape "${blind[@]}" "$client" fault connected -9 late-fence &&
        said "rank [13] on $host was killed by SIGKILL" && test_must_be_empty out &&
        rm -f fault ready.* && ends_with 137 $shape "${blind[@]}" "$client" fault connected -9 fence &&
        ! grep "carried on" out || return 1
    done
'
test_expect_success 'cancelled jobs blame no rank, and say nothing of file descriptors' '
    for _ in $(seq 20); do
        rm -f ready.* && in_background -N2 -n4 "$client" busy eager && eventually test -e ready.0 -a -e ready.3 &&
        if under_flux; then flux cancel "$(flux job last)"; else kill -TERM $job; fi &&
        ! finished && ! grep -iE "descriptor|rank [0-9]+ on " err || return 1
    done
'
if under_flux; then
    test_expect_success 'the cause reaches an output file, from the leader and from another node' '
        ends_with 139 -N2 -n2 --output=file "$mpi" crash_early 1 && grep "rank 1 on .*SIGSEGV" file &&
        ends_with 139 -N1 -n2 --error=file "$mpi" crash_early 1 && grep "rank 1 on .*SIGSEGV" file &&
        ends_with 1 -N2 --output=file sh -c "test \$PMIX_RANK = 0 || prlimit --pid \$PPID --nofile=8:; exec $client barrier" &&
        grep "out of file descriptors" file
    '
fi

test_expect_success 'nodes that loaded different series of libpmix' '
    spy version.so "-DSPY_VERSION=\\\"99.0.0\\\"" &&
    ends_with 1 -N2 -o "pmix.library=$PWD/version.so" "$client" barrier &&
    grep -E "loaded OpenPMIx 99.*pmix.library" err
'
# The host still opens descriptors for a rank that has just started. It is done once it passes output on.
test_expect_success 'a server that runs out of descriptors' '
    ends_with 1 -n1 sh -c "echo started && for _ in \$(seq 300); do grep -q started out && break; sleep 0.1; done &&
        prlimit --pid \$PPID --nofile=8: && exec $client barrier" &&
    said "out of file descriptors; raise the limit of 8"
'
if under_flux; then
    in_own_instance=(flux start)
else
    in_own_instance=()
fi
test_expect_success ROOT 'a full temporary directory' '
    mkdir small &&
    test_must_fail run_bare unshare --mount sh -c "mount -t tmpfs -o size=4m none small && TMPDIR=\$PWD/small exec \"\$@\"" - \
        "${in_own_instance[@]}" sh -c "cat /dev/zero >small/filler 2>/dev/null; exec \"\$@\"" - "${launcher[@]}" -n1 true &&
    grep "cannot write to the temporary directory .*small.*No space left" err
'
test_expect_success 'a short stress run' '
    "$top/scripts/stress" --no-build --host "$TEST_HOST" --jobs 40 --seed 1
'

test_done
