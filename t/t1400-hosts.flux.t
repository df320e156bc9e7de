#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Separate hosts, and what happens when their network or a broker fails'

if [ -z "${TEST_IN_FLUX:-}" ] && unshare --net --pid --fork --mount-proc true 2>/dev/null; then
    TEST_IN_FLUX=hosts exec "$(dirname "$0")/hosts.sh" bash "$0" "$@"
fi

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

[ "$TEST_IN_FLUX" != hosts ] || test_set_prereq HOSTS

unplug () { ip -netns switch link set "port$1" nomaster; }
plug_in () { ip -netns switch link set "port$1" master bridge; }

# start_slow_job NODES FIRST: the ranks from FIRST on keep the others waiting. Each notes its process.
start_slow_job () {
    rm -f go ready.* pid.* &&
    in_background -N"$1" -o pmix.stall-warning=1s sh -c 'echo $$ >pid.$PMIX_RANK && exec "$@"' - "$client" slow "$2" &&
    eventually are_ready "$1"
}
are_ready () { test "$(find . -name 'ready.*' | wc -l)" = "$1"; }

test_expect_success HOSTS 'Open MPI starts on four hosts, with and without remote keys' '
    run -N4 -n8 "$mpi" layout && printed "2 2 2 2 2 2 2 2" && test_must_be_empty err &&
    run -N4 -n6 -o pmix.remote-keys=none "$mpi" layout && printed "2 2 2 2 1 1" &&
    run -N4 sh -c "echo \$(hostname) \$PMIX_HOSTNAME" && printed "host0 host0" "host1 host1" "host2 host2" "host3 host3"
'
test_expect_success HOSTS 'a large exchange, gets on demand, and names' '
    succeeds -N4 -n8 "$client" exchange 1000000 && succeeds -N4 "$client" late_commits && succeeds -N2 -n4 "$client" names
'
# sent ARG...: runs a case, and prints the bytes that this host has sent meanwhile.
sent () {
    local bytes=(awk '$1 == "eth0:" { print $10 }' /proc/net/dev) began
    began=$("${bytes[@]}") && succeeds "$@" >&2 && echo $(($("${bytes[@]}") - began))
}
for library in "${libraries[@]}"; do
    test_expect_success HOSTS "ten fences of the same data, and one more key, cost little more than one fence, with $library" '
        job=(-N4 --tasks-per-node=3 -o cpu-affinity=off -o "pmix.library=$library" "$client" repeat) &&
        one=$(sent "${job[@]}" 1 100000) && ten=$(sent "${job[@]}" 10 100000 later) && echo "$one $ten" &&
        test "$one" -gt 2000000 && test $((10 * ten)) -le $((12 * one))
    '
done
test_expect_success HOSTS,OMPI5 'Sessions' '
    run -N4 "$mpi" sessions 2 && test -s out && test_must_be_empty err
'
test_expect_success HOSTS 'spawn, inside and as a job' '
    run -N4 -o pmix.spawn=inside "$mpi" spawn 4 NONE && grep -x done out &&
    run -N2 -o pmix.spawn=job "$mpi" spawn 4 NONE && grep -x done out
'
test_expect_success HOSTS 'two jobs connect' '
    flux submit -t 40s -o mpi=openmpi@5 -N2 "$mpi" separate client &&
    run -N2 "$mpi" separate server && printed 4
'
test_expect_success HOSTS 'mpiexec takes hosts by name and by address' '
    run_bare flux-pmix mpiexec --host host1:2,host3:1 -n 3 "$mpi" layout && printed "2 2 1" &&
    printf "%s slots=1\n" 198.51.100.12 HOST4.example.org localhost >hosts &&
    run_bare flux-pmix mpiexec --hostfile hosts --output rank hostname && printed "[0]<stdout>: host2" "[1]<stdout>: host4" "[2]<stdout>: host0"
'
test_expect_success HOSTS 'a crash is named with its host' '
    ends_with 139 -N4 "$mpi" crash_early 3 && said "rank 3 on host3 was killed by SIGSEGV"
'
# A wait is warned of once, so none begins before the link is cut.
test_expect_success HOSTS 'a link that is cut for a moment is named, and costs the job nothing' '
    start_slow_job 4 0 && unplug 2 && touch go &&
    eventually grep "no answer.*host2" err; named=$? && plug_in 2 && finished && test $named = 0 && printed done
'
test_expect_success HOSTS 'a killed broker is blamed, and not the ranks that abort over it' '
    rm -f ready.* && broker=$(flux exec -r 5 flux getattr broker.pid) &&
    in_background -N2 --requires=host:host0,host5 --output=halo.out "$mpi" halo && eventually are_ready 2 &&
    kill -KILL $broker && ! finished && flux job wait-event -t 5 "$(flux job last)" exception | grep host5
'
test_expect_success HOSTS 'a link that stays cut ends the job on the nodes that Flux still reaches' '
    start_slow_job 3 2 && unplug 2 && ! finished && grep "node failure on host2" err && eventually gone $(cat pid.0 pid.1)
'
test_expect_success HOSTS 'no rank outlives the killed broker of its host' '
    start_slow_job 2 1 && kill -KILL "$(flux exec -r 1 flux getattr broker.pid)" &&
    ! finished && grep "node failure on host1" err && eventually gone $(cat pid.0 pid.1)
'

test_done
