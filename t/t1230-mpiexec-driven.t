#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='mpiexec as test runners and drivers use it: killed, wide, and many at once'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

eval "$(flux-pmix env --mpirun)"

# kill_tree PID: as ctest ends a test that has run out of time.
kill_tree () {
    local child
    for child in $(ps -o pid= --ppid "$1"); do kill_tree "$child"; done
    kill -KILL "$1" 2>/dev/null || :
}

# start FLAG...: runs two ranks that note their process ids, as $job.
start () {
    : >err
    mpirun "$@" -n 2 sh -c 'echo $$ >new.$$ && mv new.$$ pid.$$ && exec sleep 100' >out 2>err </dev/null &
    job=$!
}
has_ranks () { test "$(find . -name 'pid.*' | wc -l)" = "$1"; }
no_rank_is_left () { find . -name 'pid.*' -exec cat {} + | while read -r pid; do gone "$pid" || exit; done; }
no_job_is_left () { ! under_flux || flux queue idle --quiet --timeout=40s; }

test_expect_success 'a job ends when its mpiexec is killed with all that descend from it' '
    start && eventually has_ranks 2 && kill_tree $job && eventually no_rank_is_left && no_job_is_left
'
test_expect_success 'also if mpiexec was stopped' '
    rm pid.* && start && eventually has_ranks 2 && kill -STOP $job && sleep 3 && ! no_rank_is_left &&
    kill_tree $job && eventually no_rank_is_left && no_job_is_left
'
test_expect_success 'and at any moment of the launch' '
    for delay in $(seq 2 4 60); do start && sleep "${delay}e-3" && kill_tree $job || return; done &&
    no_job_is_left && eventually no_rank_is_left
'
test_expect_success '256 ranks run on a node under a soft limit of 1024 files' '
    (ulimit -Sn 1024 && limit=120 run_bare mpirun --host localhost:256 --bind-to none "$client" exchange 8) && printed done
'

if under_flux; then
    is_queued () { test "$(flux jobs --no-header --filter=pending | wc -l)" = "$1"; }

    test_expect_success 'a queued job leaves the queue, or starts no rank if nothing is left to take it out' '
        rm -f pid.* && holder=$(flux submit -N4 -t 100s sleep 100) && flux job wait-event -t 30 $holder start &&
        start --wait-for-scheduler && eventually said "waiting for resources" && kill -KILL $job && eventually is_queued 0 &&
        start --wait-for-scheduler && eventually said "waiting for resources" && kill_tree $job && is_queued 1 &&
        flux cancel $holder && no_job_is_left && has_ranks 0 &&
        flux job eventlog "$(flux job last)" | grep "mpiexec was killed"
    '
    test_expect_success 'a shell that is lost before any rank has connected ends the job' '
        ! run_bare mpirun --map-by node -n 1 sh -c "touch up; exec sleep 100" \
            : -n 1 --host +n1 sh -c "until test -e up; do sleep 0.05; done; kill -KILL \$PPID" &&
        said "rank 1 on .* was lost with its shell" && no_job_is_left
    '
    cat >extend <<'END'
#!/bin/sh -e
mpirun -n 1 true
flux --parent update "$(flux getattr jobid)" duration=1h
timeout 30 sh -c 'until test "$(flux job timeleft)" -gt 1000 &&
    flux kvs eventlog get resource.eventlog | grep -q resource-update; do sleep 0.05; done'
mpirun -n 1 flux job timeleft
END
    chmod +x extend
    test_expect_success 'a launch has the time of an allocation that was extended' '
        run_bare flux alloc -N1 -t 100s ./extend && test "$(cat out)" -gt 1000
    '
    cat >meet <<'END'
#!/bin/sh
# Says where it runs, and stays until all four launches have their cores.
echo "$(flux getattr rank) $(grep Cpus_allowed_list /proc/self/status)" >>places
timeout 30 sh -c 'until test "$(wc -l <places)" = 4; do sleep 0.05; done'
END
    chmod +x meet
    test_expect_success 'launches that start at once on different nodes take different cores' '
        for _ in 1 2 3; do
            rm -f places && run_bare flux exec -r all mpirun -n 1 ./meet &&
            test "$(sort -u places | wc -l)" = 4 && no_job_is_left || return
        done
    '
fi

test_done
