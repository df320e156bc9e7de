#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='The owner of an instance cannot choose what a guest runs, loads or writes'

if [ -z "${TEST_IN_FLUX:-}" ] && flux version | grep -q libflux-security && unshare --pid --fork --mount-proc true 2>/dev/null; then
    export BROKER_VARIABLES='FLUX_PMIX_DEFAULT_OPTIONS={"library":"/no/such"} FLUX_PMIX_DEFAULT_MPI=none'
    BROKER_VARIABLES+=' PMIX_MCA_ptl_base_report_uri=/run/drop/uri'
    TEST_IN_FLUX=multi-user exec "$(dirname "$0")/multi-user.sh" bash "$0" "$@"
fi

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

as_owner=() as_guest=() options=()
if [ "$TEST_IN_FLUX" = multi-user ]; then
    test_set_prereq SECURITY
    as_owner=(setpriv --reuid=owner --regid=54301 --clear-groups)
    as_guest=(setpriv --reuid=guest --regid=54302 --clear-groups)
    mkdir -m 1777 /run/drop
fi
launcher=("${as_guest[@]}" flux run -t "${limit}s")

# The guest needs a client that it may read, with a library that it may read too.
test_expect_success 'build a client for the guest' '
    make -s -f "$top/t/src/Makefile" -o mpi client LIBPMIX="$(pkg-config --variable=libdir pmix)/libpmix.so" && chmod -R a+rwX .
'

# start_job USER...: a job of two nodes, run through that prefix, whose ranks wait for the file `go`.
start_job () {
    rm -f go ready.* forged job.out && user=$("$@" id -u) &&
    id=$("$@" flux submit -t 60s -N2 --output=job.out "${options[@]}" ./client slow 1) && eventually test -e ready.0 -a -e ready.1 &&
    read -r first second <<<"$(flux jobs -no "{ranks}" "$id" | grep -oE "[0-9]+" | xargs)"
}

# forge CHILD_NUMBER SIGNATURE: has the owner of the instance ask the job's second node to make a file.
forge () {
    "$top/target/debug/examples/forge" "$(flux job id "$id")" "$first" "$second" "$@" touch "$PWD/forged" |
    "${as_owner[@]}" flux python -c 'if True:
        import flux, sys
        broker, message = flux.Flux(), sys.stdin.buffer.read()
        broker.rpc_raw(sys.argv[1], message, len(message), int(sys.argv[2]), flux.constants.FLUX_RPC_NORESPONSE)
        broker.rpc(sys.argv[1] + "-ping", {}, int(sys.argv[2])).get()
        ' "$user-shell-$(flux job id --to=f58plain "$id").pmix" "$second"
}

# signature MECHANISM USER...: of some text, in the name of the guest unless the mechanism forbids that.
signature () {
    "${@:2}" flux python -c 'if True:
        import flux.security, sys
        context = flux.security.SecurityContext()
        sign = context.sign_wrap if sys.argv[1] == "munge" else lambda *more: context.sign_wrap_as(54302, *more)
        print(sign(b"text", sys.argv[1]).decode())
        ' "$1"
}

test_expect_success 'in the instance of its own user, that message does start a program' '
    options=(-o pmi=pmix -o "pmix.library=$(pkg-config --variable=libdir pmix)/libpmix.so") &&
    start_job "${as_owner[@]}" && options=() && forge 7 "" &&
    eventually test -e forged; made=$? && flux cancel "$id" && flux job wait-event -t 60 "$id" clean && test $made = 0 && rm -f /run/drop/uri
'
test_expect_success SECURITY 'in the job of a guest it is refused, whatever it bears, and the job goes on' '
    start_job "${as_guest[@]}" && forge 7 "" && forge 8 "$(signature munge "${as_owner[@]}")" &&
    forge 9 "$(signature none "${as_owner[@]}")" && forge 10 "$(signature munge "${as_guest[@]}")" &&
    touch go && flux job status "$id" && absent forged && grep -x done job.out &&
    for cause in "it has no signature" "user 54301 has signed it" "mechanism none" "that of another request"; do
        grep "refused to start a spawned job that the job.s owner has not signed: .*$cause" job.out || return 1
    done
'
test_expect_success SECURITY 'the variables of the brokers choose no library and no file' '
    succeeds -N2 ./client exchange 10 && absent /run/drop/uri
'
test_expect_success SECURITY 'a guest spawns inside its job, on another node too, and as a job' '
    run -N2 -o pmix.spawn=inside ./client spawn_plain 2 sh -c "echo \$(id -un) \$FLUX_JOB_NNODES" && printed done "guest 2" "guest 2" &&
    run -n1 -o pmix.spawn=job ./client spawn_plain 1 id -un && printed done guest
'
test_expect_success SECURITY 'a spawn that cannot be signed fails with that cause' '
    rm -f go && in_background -N1 -o pmix.spawn=inside sh -c "touch started; until test -e go; do sleep 0.05; done; exec ./client spawn_plain 1 true" &&
    eventually test -e started && chmod 700 /run/munge && touch go && ! finished; failed=$? && chmod 755 /run/munge &&
    test $failed = 0 && grep "cannot start true, spawned by rank 0: it cannot be signed" err
'
test_expect_success SECURITY 'the commands and mpiexec work for a guest' '
    start_job "${as_guest[@]}" && run_bare "${as_guest[@]}" flux-pmix stacks "$id" && grep case_slow out &&
    touch go && flux job status "$id" &&
    run_bare "${as_guest[@]}" flux-pmix mpiexec -n 2 ./client exchange 10 && printed done
'
test_expect_success SECURITY 'the ranks of a guest may lock as much memory as under flux run' '
    run bash -c "ulimit -l" && allowed=$(cat out) &&
    (ulimit -Sl 16 && run_bare "${as_guest[@]}" flux-pmix mpiexec -n 1 bash -c "ulimit -l") && printed "$allowed"
'

test_done
