#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Healthy jobs that are slow, long or awkward are never ended'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

for library in "${libraries[@]}"; do
    if test "$library" -ef "$TEST_LIBPMIX"; then rounds=1000; else rounds=50; fi
    test_expect_success "$rounds reconnects leave no descriptor open, with $library" '
        rm -f entering.* &&
        limit=120 run -N1 -n2 -o "pmix.library=$library" "$client" reconnect_often $rounds &&
        test "$(cat out)" -le 3 && test_must_be_empty err
    '
    test_expect_success "a rank that is held inside PMIx_Init holds up no other, with $library" '
        rm -f held passed && succeeds -N1 -n2 -o "pmix.library=$library" "$client" held passed
    '
done
test_expect_success 'and may be held for long' '
    rm -f held go && in_background -N1 -n2 "$client" held go &&
    eventually test -e held && sleep 12 && touch go && finished && printed done && test_must_be_empty err
'
test_expect_success 'a flood of events takes ten lines' '
    run -N2 "$client" flood 200 && printed done && test "$(wc -l <err)" = 10 && said "further events on"
'

if under_flux; then
    # submit NAME ARG...: starts a job of two nodes beside others, with its output in the file NAME.
    submit () { flux submit -t 60s -N2 --output="$1" "${@:2}" >"$1.id"; }
    status_of () { flux job status "$(cat "$1.id")"; }
    plain=(sh -c 'test $FLUX_TASK_RANK = 1 || exec sleep 50')

    test_expect_success 'the exit timer runs for all but ranks that finalized, and as the user or site says' '
        echo "shell.options[\"pmix-default\"] = \"off\"" >off.lua &&
        echo "shell.options[\"exit-timeout\"] = shell.options[\"exit-timeout\"] or \"1s\"" >site.lua &&
        submit users -o pmi=pmix -o exit-timeout=1s "$mpi" late_work 20000 &&
        submit sites -o pmi=pmix -o "userrc=$PWD/site.lua" "$mpi" late_work 20000 &&
        ! status_of users && ! status_of sites && grep "exit-timeout=1s has expired" users sites &&
        submit late -o pmi=pmix "$mpi" late_work 33000 &&
        submit wrapped env "$mpi" late_work 33000 &&
        submit plain -o pmi=pmix "${plain[@]}" &&
        submit switched-off -o "userrc=$PWD/off.lua" "${plain[@]}" &&
        submit bystander "${plain[@]}" &&
        status_of late && status_of wrapped && test "$(cat late wrapped | xargs)" = "done done" &&
        ! status_of plain && grep "rank 1 on .* exited with code 0 before PMIx_Init, .*exit-timeout" plain &&
        ! status_of switched-off && grep "exit-timeout=30s has expired" switched-off &&
        ! status_of bystander && grep "pmix: rank 1 on [^ ?]* exited with code 0, .*exit-timeout=30s had expired" bystander
    '
    test_expect_success 'a child is not taken to have ended when the watch on it fails' '
        rm -f go ./*.pid && id=$(flux submit -t 40s -n1 -o pmi=pmix --input=/dev/null --output=file "$mpi" pair leave late) &&
        eventually test -s parent.pid && eventually gone "$(cat parent.pid)" &&
        flux exec -r all flux module reload job-info && eventually grep -E "lost the (eventlog|guest\.)" file &&
        touch go && ! flux job status "$id" && test "$(grep -cx "late output" file)" = 1 && grep "failed: .*3" file
    '
    test_expect_success 'a lookup waits for a job whose shell is silent, and names it' '
        rm -f go published && id=$(flux submit -t 40s -n1 -o pmi=pmix sh -c "echo \$PPID >shell; exec $client offer") &&
        eventually test -e published && kill -STOP "$(cat shell)" &&
        in_background -n1 -o pmix.stall-warning=4s "$client" seek wide 0 &&
        { eventually grep -q "for job flux-$(flux job id "$id")-.* to say if it has published" err; named=$?; } &&
        kill -CONT "$(cat shell)" && finished && printed found && touch go && flux job status "$id" && test $named = 0
    '
fi

test_done
