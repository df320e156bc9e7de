#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Names, connections between jobs, and fault tolerance'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

test_expect_success 'ranges, persistence, waiting and unpublishing' '
    succeeds -N2 -n4 "$client" names
'
test_expect_success 'a lookup that waits long says so' '
    run -n1 -o pmix.stall-warning=1s "$client" seek nobody 2 && printed missing &&
    said "has waited 1 s for someone to publish \[\"nobody\"\]"
'
test_expect_success 'two halves of a job connect' '
    succeeds -N2 -n4 "$mpi" halves
'
test_expect_success 'ranks that connect to one port at once are accepted in turn' '
    succeeds -N2 -n4 "$mpi" queue
'
for library in "${libraries[@]}"; do
    test_expect_success "requests that name a job that does not exist are refused, with $library" '
        run -n1 -o "pmix.library=$library" "$client" name_job flux-12345-0@0 0 &&
        test "$(grep -cE "UNREACH|NOT.FOUND|INVALID.NAMESPACE" out)" = 3
    '
done
test_expect_success 'so are those that name a node of this job that has no such name' '
    run -n1 sh -c "$client name_job \${PMIX_NAMESPACE%-*}-3@0 0" && test "$(grep -cE "UNREACH|NOT.FOUND|INVALID.NAMESPACE" out)" = 3
'

# tolerates ARG...: the survivors finish, and were told without waiting for any time-out.
tolerates () {
    rm -f fault told survivors-ready &&
    test_expect_code 137 run -o pmix.fault-tolerant "$@" && printed "done" &&
    test $(($(cat told) - $(cat fault))) -le 15000
}

test_expect_success OMPI5 'survivors of a dead rank are told, shrink and finalize' '
    tolerates -N2 -n4 "$mpi" survive 3 0 && said "rank 3 on .* was killed by SIGKILL .*; the job goes on" &&
    tolerates -N1 -n2 "$mpi" survive 1 0
'
for library in "${libraries[@]}"; do
    test "$library" -ef "$TEST_LIBPMIX" || test_expect_success OMPI5 "the same with $library serving" '
        tolerates -N2 -n4 -o "pmix.library=$library" "$mpi" survive 3 0
    '
done
test_expect_success OMPI5 'the same when all ranks of two nodes die' '
    tolerates -N4 -n8 "$mpi" survive 4 0
'
test_expect_success OMPI5 'and after a death in the collectives of several nodes' '
    test_expect_code 137 run -N2 -n4 -o pmix.fault-tolerant "$mpi" reduce_on && printed done && said "killed by" && ! grep notify err
'
test_expect_success 'han is off for such a job, unless it has one node or the user chose' '
    show=(-o pmix.fault-tolerant sh -c "echo \${OMPI_MCA_coll_han_priority-unset}") &&
    run -N2 "${show[@]}" && printed -1 -1 && run -N1 -n1 "${show[@]}" && printed unset &&
    OMPI_MCA_coll_han_priority=50 run -N2 "${show[@]}" && printed 50 50 &&
    OMPI_MCA_coll=basic,han run -N2 "${show[@]}" && printed unset unset
'
test_expect_success 'a get from a rank that never connected ends even such a job' '
    ends_with 4 -N1 -n2 -o pmix.fault-tolerant "$client" fault before-init 4 get &&
    said "rank 1 on .* exited with code 4 before PMIx_Init"
'

if under_flux; then
    test_expect_success OMPI5 'they go on past the exit timer of Flux' '
        limit=60 tolerates -t 60s -N2 -n2 "$mpi" survive 1 32
    '
    test_expect_success OMPI5 'and past the loss of a leaf broker' '
        cat >lose-broker <<-\EOT &&
	flux run -t 30s -o mpi=openmpi@5 -o pmix.fault-tolerant -N3 -n3 "$1" survive 2 0 external &
	for i in $(seq 400); do test -e doomed && break; sleep 0.05; done
	date +%s%3N >fault && kill -KILL "$(flux exec -r 2 flux getattr broker.pid)"
	wait
	EOT
        run_bare flux start --test-size=3 --test-exit-mode=leader sh lose-broker "$mpi";
        printed done && test $(($(cat told) - $(cat fault))) -le 15000
    '

    # in_second_job ARG...: like `run`, while another job has the files `out` and `err`.
    in_second_job () { timeout 50 "${launcher[@]}" "$@" >out2 2>err2 </dev/null; }

    test_expect_success 'names reach the other jobs of the user, and vanish with their own' '
        rm -f go published && flux submit -t 60s -o pmi=off sleep 60 &&
        in_background -n1 "$client" offer && eventually test -e published &&
        in_second_job -n1 "$client" seek wide 0 && grep -x found out2 &&
        in_second_job -n1 "$client" seek narrow 0 && grep -x missing out2 &&
        touch go && finished &&
        run -n1 "$client" seek wide 0 && printed missing && flux cancel --all
    '
    test_expect_success 'requests that name a job that is queued, or does not use PMIx, are refused' '
        for how in --urgency=hold "--wait-event=start --requires=rank:0"; do
            id=$(flux submit -t 60s $how sleep 60) &&
            run -n1 "$client" name_job "flux-$(flux job id $id)-0@0" 0 && flux cancel $id &&
            test "$(grep -cE "UNREACH|NOT.FOUND|INVALID.NAMESPACE" out)" = 3 && said "not running, or does not use PMIx" || return 1
        done
    '
    test_expect_success 'a lookup waits for a job that has not started' '
        rm -f go seeking && in_background -n1 sh -c "$client seek wide 20 && touch go" &&
        eventually test -e seeking && in_second_job -n1 "$client" offer && finished && printed found
    '
    test_expect_success ROOT 'the requests of another user are refused' '
        rm -f go published && in_background -n1 "$client" offer && eventually test -e published &&
        id=$(flux job last) &&
        ping=(flux python -c "import flux, sys; flux.Flux().rpc(sys.argv[1], {}, int(sys.argv[2])).get()"
              "$(id -u)-shell-$(flux job id --to=f58plain $id).pmix-ping" "$(flux jobs -no {ranks} $id)") &&
        "${ping[@]}" &&
        ! FLUX_HANDLE_USERID=54321 FLUX_HANDLE_ROLEMASK=0x2 "${ping[@]}" 2>refusal && grep -i permission refusal &&
        touch go && finished
    '
    test_expect_success 'two jobs connect' '
        rm -f published && in_background -N2 -n3 "$mpi" separate server &&
        in_second_job -N2 -n2 "$mpi" separate client && grep -x 5 out2 && finished && printed 5
    '
    test_expect_success 'jobs that connect to one port at once are accepted in turn' '
        rm -f go published && in_background -n1 "$mpi" serve 3 &&
        clients=$(flux submit --cc=1-3 -t 40s -n1 -o pmi=pmix -o pmix.stall-warning=0.5s "$mpi" separate client) &&
        for id in $clients; do
            eventually has_logged "$id" "for someone to publish" || return 1
        done &&
        touch go && finished && printed 2 2 2 && flux job status $clients
    '
    test_expect_success 'a get from a job whose name was read, and which has since ended, is an error' '
        rm -f go published ended && first=$(flux submit -t 40s -n1 -o pmi=pmix "$client" offer) &&
        eventually test -e published && in_background -n1 "$client" outlive &&
        flux job wait-event -t 30 "$first" clean && flux run -t 30s true && touch ended && finished
    '
    test_expect_success 'when one dies, the other gets an error from its next operation' '
        rm -f go published && in_background -n1 "$mpi" separate server check &&
        ! in_second_job -n1 "$mpi" separate client crash && touch go &&
        finished && printed error && said "which this job has contacted, failed"
    '
    test_expect_success 'or is ended, if it waits for a message' '
        rm -f published ./*.pid && in_background -n1 "$mpi" separate server wait &&
        ! in_second_job -n1 "$mpi" separate client crash &&
        ! finished && said "to which this job is connected, failed"
    '
fi

test_done
