#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='What children get of their Flux job, inside it and as jobs of their own'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

cores=$(flux resource list -i 0 -no '{ncores}')
launch=("$client" launch 1)

# start ARG...: submits a job, as $id, and waits until its child has made the file `ready`.
start () {
    rm -f ready && id=$(flux submit -t 40s -o mpi=openmpi@5 "$@") && eventually test -s ready
}
output () { run_bare flux job attach "$id"; }
has_pending_job () { test -n "$(flux jobs -no '{id}' -f pending)"; }
expires_after () { test "$(flux jobs -no '{t_remaining:.0f}' "$1")" -gt "$2"; }

cat >catch <<'END'
#!/bin/sh
trap 'echo caught; kill $! 2>/dev/null; exit 0' "$1"
echo "$FLUX_JOB_ID" >ready
sleep 40 >/dev/null 2>&1 & wait
END
chmod +x catch

for mode in inside job; do
    if [ $mode = job ]; then parent=(-n1 -o pmix.spawn=job); else parent=(-N1 -o pmix.spawn=inside); fi
    test_expect_success "a child gets what flux job kill sends ($mode)" '
        start "${parent[@]}" "${launch[@]}" 1 ./catch WINCH && flux job kill -s WINCH "$id" && output && printed caught "ended 0"
    '
    test_expect_success "a job with no exit-timeout can spawn ($mode)" '
        run "${parent[@]}" -o exit-timeout=none "${launch[@]}" 1 true && printed "ended 0"
    '
    test_expect_success "the exit-timeout ends a child whose other rank runs on ($mode)" '
        run "${parent[@]}" -o exit-timeout=1s "${launch[@]}" pmix.mapby=:OVERSUBSCRIBE 2 sh -c "test \$PMIX_RANK = 0 || exec sleep 60" &&
        grep -x "ended [1-9][0-9]*" out && said "spawned by rank 0 as job .*, failed"
    '
done
test_expect_success 'a child inside gets the signal at the time limit, and its output goes to the file' '
    start -N1 -t 3s --output=file "${launch[@]}" 1 ./catch ALRM && ! output && grep -x caught file
'
test_expect_success 'a child that is a job has the urgency and constraints of its parent, but not its map' '
    start -n1 --urgency=7 --requires=rank:2-3 -o cpu-affinity=map:0 "${launch[@]}" 1 ./catch WINCH &&
    flux job info "$(cat ready)" jobspec >jobspec && test "$(flux jobs -no {urgency} "$(cat ready)")" = 7 &&
    grep -F 2-3 jobspec && ! grep -F map:0 jobspec && grep "limit.: *.1G" jobspec
'
test_expect_success 'its time limit is extended with that of its parent' '
    flux update "$id" duration=+1h && eventually expires_after "$(cat ready)" 3500 &&
    flux job kill -s WINCH "$id" && output
'
test_expect_success 'it is held to the default duration of the site and to the nodes of its queue' '
    cat >site.toml <<-END &&
	policy.jobspec.defaults.system = { duration = "10m", queue = "all" }
	queues = { all = {}, far = { requires = [ "far" ] } }
	resource = { noverify = true, config = [ { hosts = "near,far", cores = "0-1" }, { hosts = "far", properties = [ "far" ] } ] }
	END
    cat >limits <<-\END && chmod +x limits &&
	#!/bin/sh
	left=$(flux job timeleft) && echo "$(flux getattr rank) $((left <= 600))"
	END
    run_bare flux start --test-size=2 --test-hosts=near,far --config-path=site.toml sh -c \
        "flux queue start --all --quiet && flux run -q far -n1 -o mpi=openmpi@5 -o pmix.spawn=job ${launch[*]} 1 ./limits" &&
    printed "1 1" "ended 0"
'
test_expect_success 'a child that waits in the queue starts inside as soon as cores come free there' '
    hog=$(flux submit -t 60s -N3 --exclusive --wait-event=start sleep 60) && rm -f go &&
    in_background -N1 -n "$cores" sh -c "test \$PMIX_RANK = 0 && exec $client beget_alone echo inside; until test -e go; do sleep 0.1; done" &&
    eventually has_pending_job && touch go && finished && printed inside && flux cancel $hog
'
test_expect_success 'pmix.universe-size=instance counts what one spawn can get' '
    flux queue idle --quiet --timeout=30s &&
    run -N2 -n2 --requires=rank:1-3 -o pmix.universe-size=instance printenv OMPI_UNIVERSE_SIZE && printed $((3 * cores)){,} &&
    run -N4 -o pmix.universe-size=instance -o pmix.spawn=job printenv OMPI_UNIVERSE_SIZE && printed 4{,,,}
'

# The broker of the second shell stops hearing of the job's commits before the leader has made any.
cat >deafen <<'END'
#!/bin/bash
if [ "$1" = 1 ]; then
    flux python -c 'import flux, os; flux.Flux().rpc("kvs.setroot-pause", {"namespace": os.environ["FLUX_KVS_NAMESPACE"]}).get()'
    touch deaf
    condition="flux job wait-event -t 30 ${FLUX_KVS_NAMESPACE#job-} memo"
else
    condition="test -e deaf"
fi
timeout 30 sh -c "until $condition >/dev/null 2>&1; do sleep 0.05; done" && touch "waited.$1"
END
test_expect_success 'a node learns that size though its broker has missed the commit' '
    echo "os.execute (\"bash deafen \" .. shell.info.rank)" >deafen.lua &&
    run -N2 --requires=rank:1-2 --input=/dev/null -o "userrc=$PWD/deafen.lua" -o pmix.universe-size=instance \
        -o pmix.spawn=inside printenv OMPI_UNIVERSE_SIZE && printed $((2 * cores)){,} && test -e waited.0 -a -e waited.1
'

# with_bad_constraints PROGRAM...: submits a job, as $id, for which the site asks for a count that must fail.
with_bad_constraints () {
    echo 'shell.options.pmix = { ["universe-size"] = "instance" }' >site.lua &&
    id=$(flux submit --urgency=hold -t 20s -N2 -o "userrc=$PWD/site.lua" "$@") && key=$(flux job id --to=kvs "$id").jobspec &&
    flux kvs get "$key" | jq '.attributes.system.constraints = { ranks: 0 }' | flux kvs put --raw "$key=-" &&
    flux job urgency "$id" default
}
test_expect_success 'where the leader cannot count it, a job without MPI runs on all nodes' '
    with_bad_constraints echo ran && output && printed ran ran && test "$(grep -c "universe-size: .*malformed" err)" = 2
'
test_expect_success OMPI5 'and one with MPI fails, rather than run each rank alone' '
    with_bad_constraints "$mpi" layout && ! output && grep "cannot start PMIx: pmix.universe-size: .*malformed" err
'
is_watching () { test "$(flux exec -r "$1" flux module stats --parse watchers job-info)" != 0; }
test_expect_success 'no node waits for the count of a leader that has died' '
    mkfifo death && echo "if shell.info.rank == 0 then shell.die (io.open (\"death\"):read ()) end" >die.lua &&
    id=$(flux submit -t 40s -N2 --requires=rank:1-2 -o "userrc=$PWD/die.lua" -o pmix.universe-size=instance true) &&
    eventually is_watching 2 && timeout 30 sh -c "echo now >death" &&
    flux job wait-event -t 60 "$id" clean && flux job eventlog "$id" | grep "ended before its first node computed MPI_UNIVERSE_SIZE"
'
test_expect_success 'children get GPUs: those of their node inside, and else as many as each parent rank' '
    cat >gpus.toml <<-END &&
	resource = { noverify = true, config = [ { hosts = "$(hostname)", cores = "0-2", gpus = "0-1" } ] }
	END
    in_instance=(flux start --config-path=gpus.toml flux run -t 30s -o mpi=openmpi@5 -o cpu-affinity=off) &&
    run_bare "${in_instance[@]}" -N1 -o gpu-affinity=per-task "${launch[@]}" 1 printenv CUDA_VISIBLE_DEVICES && printed 0,1 "ended 0" &&
    run_bare "${in_instance[@]}" -n1 -g1 "${launch[@]}" 1 printenv CUDA_VISIBLE_DEVICES && printed 1 "ended 0"
'

test_done
