#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Spawn on the cores of the job itself'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

# A job with -N and no -n holds whole nodes, and has one rank on each.
cores=$(lscpu -p=core | grep -v '^#' | sort -u | wc -l)
inside=(-o pmix.spawn=inside)
launch=("$client" launch 1)

cat >cpus <<'END'
#!/bin/sh
awk '/Cpus_allowed_list/ { print $2 }' /proc/self/status
END
chmod +x cpus

test_expect_success 'children run in a job that holds the whole instance, and share its memory' '
    run -N4 "$mpi" near 4 ppr:1:node && printed 2{,,,,,,,} && test_must_be_empty err
'
for library in "${libraries[@]}"; do
    test_expect_success "a child is its parents neighbour, with $library" '
        run -N1 -o "pmix.library=$library" "$mpi" near 1 && printed 2 2
    '
done
test_expect_success 'cores come back, for loops and for spawns that wait for each other' '
    ALL=1 run -N2 "${inside[@]}" "$client" launch 20 $((2 * cores - 2)) true &&
    test "$(grep -cx "ended 0" out)" = 40 && test_must_be_empty err
'
test_expect_success 'children spawn children of their own' '
    run -N4 "${inside[@]}" "${launch[@]}" 1 "${launch[@]}" 1 "${launch[@]}" 1 echo deep && printed deep "ended 0"{,,} &&
    run -N2 "${inside[@]}" "$mpi" family 2 1 && printed "depth 1"{,} "depth 0"{,,,} && test_must_be_empty err
'
test_expect_success 'a node keeps no descriptor or directory of the children that have ended' '
    run -N1 "${inside[@]}" "$client" launch 60 1 sh -c "$client barrier >/dev/null &&
        echo \$(ls /proc/\$PPID/fd | wc -l) \$(ls \$PMIX_SERVER_TMPDIR | grep -c spawned)" &&
    grep -v ended out >counts && read -r first _ <counts && awk "\$1 > $first + 4 || \$2 > 2 { exit 1 }" counts
'
test_expect_success OMPI5 'a fault-tolerant job replaces a dead rank on the core that it had' '
    test_expect_code 137 run -N1 -n "$cores" "${inside[@]}" -o pmix.fault-tolerant "$mpi" replace && printed replaced
'
test_expect_success 'survivors get the event for that kind of end, with its status' '
    for end in "-9 signal 137" "3 nonzero 3" "0 unfinalized 0"; do
        run -N2 -n2 -o pmix.fault-tolerant "$client" mourn ${end%% *}
        printed "${end#* }" || return 1
    done
'
test_expect_success 'a spawn that can never fit is refused at once, with the numbers and the cure' '
    date +%s%3N >began && run -N4 "${inside[@]}" "${launch[@]}" $((4 * cores)) true && printed refused && within 10000 began &&
    said "$((4 * cores)) ranks cannot fit, as there is room for $((4 * cores - 4)) .*OVERSUBSCRIBE" &&
    if under_flux; then
        run -N4 -n $((4 * cores)) "${launch[@]}" 1 true && printed refused && within 20000 began &&
        said "room for 0 .*; as a job of its own, 1 rank cannot fit"
    fi
'
test_expect_success 'children share cores if asked to, or if their parent does' '
    run -N1 "${inside[@]}" "${launch[@]}" pmix.mapby=:OVERSUBSCRIBE $((cores + 1)) true && printed "ended 0" &&
    if under_flux; then many=--tasks-per-node=$((cores + 1)); else many=-n$((cores + 1)); fi &&
    run -N1 $many "${inside[@]}" "${launch[@]}" 1 true && printed "ended 0"
'

test_expect_success 'a hint that is not implemented gets one warning' '
    run -N1 "$client" launch 3 pmix.prefix=/opt pmix.mapby=slot:nolocal 1 true && printed "ended 0"{,,} &&
    said "hint pmix.prefix is not implemented" && said "hint map_by=nolocal is not implemented"
'
test_expect_success 'a child of a bound job takes a core that no rank has' '
    run -N1 -o cpu-affinity=map:0 "${inside[@]}" "${launch[@]}" 1 ./cpus && grep -v ended out >taken && ! grep -E "^0" taken
'
test_expect_success 'output is that of the rank that spawned, from any node and however late' '
    run -l -N2 "${inside[@]}" "${launch[@]}" pmix.mapby=node 2 sh -c "echo out; echo err >&2" &&
    printed "0: out"{,} "0: ended 0" && test "$(grep -cx "0: err" err)" = 2 &&
    rm -f go ./*.pid && in_background -N2 "${inside[@]}" "$mpi" pair leave late &&
    eventually test -s parent.pid && eventually gone "$(cat parent.pid)" && touch go &&
    ! finished && printed "late output" && grep "failed: .*3" err
'
test_expect_success 'a failure is named, and ends the other ranks of the child and a connected parent' '
    run -N2 "${inside[@]}" "${launch[@]}" 2 "$client" fault connected -9 fence && printed "ended 137" &&
    said "spawned by rank 0 as job .*, failed: rank 1 on .* was killed by SIGKILL" &&
    run -N2 "${inside[@]}" "${launch[@]}" 1 sleep 30 : 1 /no/such/program && printed refused && said "rank 1 on .* cannot run /no/such/program" &&
    rm -f ./*.pid && ends_with 137 -N1 "${inside[@]}" "$mpi" pair wait crash && said "to which this job is connected, failed"
'
test_expect_success 'a parent that waits for a child that has ended is not left waiting' '
    ends_with 1 -N1 "${inside[@]}" "$client" jilted && said "rank 0 waits in a fence with the spawned job .*, which has ended"
'
test_expect_success 'nothing is left of a child when its node is killed' '
    rm -f pids && in_background -N1 "${inside[@]}" "${launch[@]}" 1 sh -c "sleep 50 & echo \$PPID \$\$ \$! >new; mv new pids; wait" &&
    eventually test -e pids && read -r node child grandchild <pids && kill -KILL "$node" &&
    ! finished && eventually gone "$child" "$grandchild"
'
# Before Linux 5.6, a process that closes a pipe signals all others on it that have O_ASYNC set.
test_expect_success 'no rank holds the pipe by which it dies with its shell' '
    run -N1 "${inside[@]}" "${launch[@]}" pmix.mapby=:OVERSUBSCRIBE 2 ls -1 /proc/self/fd && printed {0..3}{,} "ended 0"
'
test_expect_success 'the universe is the slots of the job, which a pool then fills' '
    run -N2 "$mpi" environment && printed "0 0 $((2 * cores))" "1 0 $((2 * cores))" &&
    run -N1 "${inside[@]}" "$TEST_PYTHON" "$top/t/src/pool.py" && printed "$((cores - 1)) 55"{,}
'

test_done
