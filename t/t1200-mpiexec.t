#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='mpirun command lines'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

cores=$(lscpu -p=core | grep -v '^#' | sort -u | wc -l)
if under_flux; then slots=$((4 * cores)); else slots=$cores; fi
eval "$(flux-pmix env --mpirun)"

# runs ARG...: as a script would call it.
runs () { run_bare mpirun "$@"; }

# start COMMAND...: runs ranks that note their process ids, as $job, with default signal actions.
start () {
    rm -f pid.* && : >out && : >err || return
    env --default-signal "$@" -n 2 sh -c 'trap "echo got USR1" USR1; trap "echo got USR2" USR2
        echo $$ >new.$PMIX_RANK && mv new.$PMIX_RANK pid.$PMIX_RANK
        for _ in $(seq 400); do sleep 0.1 & wait; done' >out 2>err </dev/null &
    job=$!
    eventually test -e pid.0 -a -e pid.1
}
is_in_state () { grep -q "^State:.[$1]" "/proc/$2/status"; }
has_printed () { test "$(grep -c "$2" out)" = "$1"; }

cat >cpus <<'END'
#!/bin/sh
awk '/Cpus_allowed_list/ { print $2 }' /proc/self/status
END
chmod +x cpus

test_expect_success 'with no count it fills every slot, finds the program here, and sets the universe' '
    ln -s "$mpi" app && runs app environment && test "$(grep -c " 0 $slots$" out)" = "$slots" &&
    run_bare mpiexec -np 1 app environment && printed "0 0 $slots"
'
test_expect_success 'more ranks than slots are refused at once, unless a flag or a parameter allows them' '
    test_expect_code 1 runs -n $((slots + 1)) true && said "room for $slots; .*--oversubscribe" &&
    runs --oversubscribe -n $((slots + 1)) echo hi && has_printed $((slots + 1)) hi &&
    OMPI_MCA_rmaps_base_oversubscribe=1 runs -n $((slots + 1)) true &&
    runs -H localhost:$((cores + 1)) echo hi && has_printed $((cores + 1)) hi
'
test_expect_success 'several programs, each with its count, variables, directory and number' '
    mkdir -p "a dir" && show=(sh -c "echo \$A \$B \${PWD##*/} \$OMPI_MCA_x_y") &&
    runs -n 1 --mca x_y z -x A=1 -x "B=a b" -wdir "a dir" "${show[@]}" : -n 1 -x B=2 -wd / "${show[@]}" &&
    printed "1 a b a dir z" "1 2 z" &&
    printf "# both\r\n\r\n-n 1 app environment # first\r\n  -np 1 \"app\" environment\r\n" >apps &&
    runs --app apps && printed "0 0 $slots" "1 1 $slots"
'
test_expect_success 'arguments arrive exactly as typed' '
    runs -n 1 printf "[%s]\n" "{{id}}" "{{{a}}}{{" "" "-n" "a\"b" &&
    printed "[{{id}}]" "[{{{a}}}{{]" "[]" "[-n]" "[a\"b]"
'
test_expect_success 'a host file is read as people write it, and a foreign host is an error' '
    printf "# mine\r\n\r\nLOCALHOST slots = 1 # only one\r\n" >hosts && runs -machinefile hosts echo hi && printed hi &&
    test_expect_code 1 runs --host elsewhere true && said "elsewhere is not one of the hosts" &&
    test_expect_code 1 runs --hostfile missing true && said "hostfile missing: No such file"
'
test_expect_success 'ranks are bound by default, and say so if asked' '
    runs --report-bindings -n 2 ./cpus && test "$(sort -u out | wc -l)" = 2 && said "rank 1 on .* is bound to CPUs" &&
    runs --map-by "slot:PE=$cores" -n 1 ./cpus && printed "$(./cpus)"
'
test_expect_success 'input goes to one rank' '
    echo deck | timeout 30 mpirun -n 2 --stdin 1 --tag-output cat >out && printed "[1,1]<stdout>: deck" &&
    echo deck | timeout 30 mpirun -n 2 --stdin none cat >out && test_must_be_empty out
'
test_expect_success 'output is tagged, and copied to files' '
    runs -n 2 --tag-output sh -c "echo o; echo e >&2" && printed "[1,"{0,1}"]<stdout>: o" && said "^.1,1.<stderr>: e$" &&
    runs -n 2 --output-filename logs/run sh -c "echo o\$PMIX_RANK; echo e >&2" && printed o0 o1 &&
    test "$(cat logs/run.*.1.out logs/run.*.0.err)" = "o1
e"
'
test_expect_success 'what a rank printed before it was killed arrives unchanged, and the rank is named' '
    printf "caf\351\r\n" >words &&
    ! runs -n 1 app last_words && cmp words out && grep -x apart err && said "rank 0 on .* was killed by SIGKILL" &&
    ! run -n1 "$mpi" last_words && cmp words out &&
    ! run -n1 -o pmix.line-buffered=0 "$mpi" last_words && test_must_be_empty out &&
    ! run_bare flux-pmix run "$mpi" last_words && cmp words out && said "rank 0 on .* was killed by SIGKILL"
'
test_expect_success 'the first rank that fails ends the job, with its status' '
    ! runs -n 1 sleep 30 : -n 1 sh -c "exit 3" && said "rank 1 on .* exited with code 3" &&
    if exact_status; then test_expect_code 3 runs -n 1 sleep 30 : -n 1 sh -c "exit 3"; fi &&
    test_expect_code 127 runs -n 1 ./missing && grep missing err
'
test_expect_success 'so does the time limit' '
    ! runs --timeout 1 -n 1 sleep 30 && said "time limit of 1 s" &&
    ! MPIEXEC_TIMEOUT=1 runs -n 1 sleep 30 && said "time limit of 1 s"
'
test_expect_success OMPI5 'the deaths that a fault-tolerant job survives do not fail it' '
    runs --with-ft ulfm --oversubscribe -n 3 app reduce_on && printed done
'
test_expect_success 'a program may be a process set' '
    runs --oversubscribe -n 1 --pset ice "$client" pset ocean : -n 2 --pset ocean "$client" pset ocean &&
    printed "2 sets: ice,ocean" "1 ocean" "2 ocean" done &&
    ! runs --oversubscribe -n 3 "$client" pset ocean
'
test_expect_success 'flags that mean nothing here are accepted, and others refused by name' '
    runs --allow-run-as-root -q --prefix /opt -n 1 true && runs --version && grep "Open MPI" out &&
    runs --help && grep -e --map-by out &&
    test_expect_code 1 runs --no-such-flag true && said no-such-flag &&
    test_expect_code 1 runs --preload-files x true && said "preload-files .*flux archive"
'
test_expect_success 'MPICH is one job or a clear error' '
    mpicc.mpich "$top/examples/hello.c" -o mpich-hello &&
    if under_flux; then
        runs -n 2 mpich-hello && ! grep "of 1" out
    else
        ! runs -n 2 mpich-hello && grep "this MPICH has no PMIx" err &&
        ! run -n2 ./mpich-hello && grep "this MPICH has no PMIx" err
    fi
'
commands=(mpirun)
under_flux || commands+=("flux-pmix run")
for command in "${commands[@]}"; do
    test_expect_success "$command forwards USR1 and USR2, stops on Ctrl-Z, and ends on Ctrl-C" '
        start $command && kill -USR1 $job && eventually has_printed 2 USR1 &&
        kill -USR2 $job && eventually has_printed 2 USR2 &&
        kill -TSTP $job && eventually is_in_state T "$(cat pid.1)" && eventually is_in_state T $job &&
        kill -CONT $job && eventually is_in_state SR "$(cat pid.1)" &&
        kill -INT $job && test_expect_code 130 wait $job && eventually gone $(cat pid.*)
    '
done
test_expect_success 'its job does not outlive it' '
    start mpirun && kill -KILL $job && eventually gone $(cat pid.*)
'

if under_flux; then
    test_expect_success 'ranks fill nodes, or go round them' '
        node=(sh -c "echo \$PMIX_RANK@\$(flux getattr rank)") && flux queue idle --quiet --timeout=30s &&
        runs -n $((cores + 1)) "${node[@]}" && test "$(cut -d@ -f2 out | sort -u | wc -l)" = 2 &&
        runs --map-by node -n 5 "${node[@]}" && printed 0@0 1@1 2@2 3@3 4@0 &&
        runs -N 1 app layout && printed "1 1 1 1"
    '
    test_expect_success 'several share the allocation, and one that has to wait says so' '
        start mpirun && { timeout 40 mpirun echo late >late 2>waiting </dev/null & } && second=$! &&
        eventually grep "is waiting for resources" waiting && kill -INT $job && wait $second &&
        test "$(grep -c late late)" = "$slots"
    '
    test_expect_success 'the mpi option of an allocation is the default of its jobs' '
        run_bare flux alloc -t 30s -N2 -o mpi=openmpi@5 sh -c "flux run --env=-FLUX_PMIX* -N2 $mpi layout &&
            ! flux run -o pmi=simple printenv PMIX_RANK" && printed "1 1"
    '
fi

test_done
