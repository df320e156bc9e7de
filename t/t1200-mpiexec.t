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
    env --default-signal "$@" -n 2 sh -c 'trap "echo got USR1" USR1; trap "echo got USR2" USR2; trap "echo got ALRM" ALRM; trap "echo got XCPU" XCPU
        rounds=$(seq 400) && echo $$ >new.$PMIX_RANK && mv new.$PMIX_RANK pid.$PMIX_RANK
        for _ in $rounds; do sleep 0.1 & wait; done' >out 2>err </dev/null &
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
[ ! -e /proc/self/numa_maps ] || test_set_prereq NUMA
test_expect_success NUMA 'memory is bound only if that is asked for' '
    policy=(-n 1 --bind-to core grep -oE "[a-z]+[^ ]* stack" /proc/self/numa_maps) && runs "${policy[@]}" && printed "default stack" &&
    runs --prtemca hwloc_default_mem_alloc_policy local_only "${policy[@]}" && grep -x "bind:[0-9]* stack" out &&
    ! runs --prtemca hwloc_default_mem_alloc_policy near "${policy[@]}" && said "use none or local_only"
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
    runs --allow-run-as-root -q --prefix /opt -n 1 true && runs -n 1 --map-by :oversub true &&
    runs --help && grep -e --map-by out &&
    test_expect_code 1 runs --no-such-flag true && said no-such-flag &&
    test_expect_code 1 runs --xterm 0 true && said "xterm is not supported"
'
test_expect_success 'the limits and the umask are those of the caller' '
    (ulimit -s 16384 && ulimit -Sn 900 && umask 027 && runs -n 1 bash -c "echo \$(ulimit -s) \$(ulimit -Sn) \$(umask)") &&
    printed "16384 900 0027"
'
test_expect_success 'two launches that wait for each other both run' '
    { timeout 40 mpirun sh -c "touch sea; until test -e air; do sleep 0.05; done" </dev/null & } && first=$! &&
    runs sh -c "touch air; until test -e sea; do sleep 0.05; done" && wait $first
'
test_expect_success 'an abort gives its code, even 0, and an exit code may be no failure' '
    if exact_status; then runs -n 2 app abort 0 && test_expect_code 9 runs -n 2 app abort 9; fi &&
    runs --runtime-options error-nonzero-status=false -n 1 sh -c "exit 3" : -n 1 sh -c "sleep 0.3; echo on" && printed on &&
    ! runs --runtime-options error-nonzero-status=false -n 1 sh -c "kill -SEGV \$\$"
'
test_expect_success 'runtime options start an agent, or nothing' '
    runs --runtime-options "exec-agent=env A=1" -n 1 printenv A && printed 1 &&
    runs --runtime-options donotlaunch --display-allocation -n 2 touch ran && absent ran &&
    grep "slots=$cores" out && grep "Process rank: 1 Bound: package.0..core:L1.$" out
'
test_expect_success 'parameters come from flags, variables and files, the strongest first' '
    mkdir -p home/.prte site/etc && export HOME=$PWD/home OPAL_PREFIX=$PWD/site && too_many=(-n $((slots + 1)) true) &&
    printf "\357\273\277# ours\r\n\r\n rmaps_default_mapping_policy = :OVERSUBSCRIBE \r\n" >site/etc/prte-mca-params.conf &&
    runs "${too_many[@]}" && ! runs --map-by :nooversubscribe "${too_many[@]}" &&
    echo "mapby=:nooversubscribe" >home/.prte/mca-params.conf && ! runs "${too_many[@]}" &&
    PRTE_MCA_mapby=:oversubscribe runs "${too_many[@]}" &&
    echo "localhost slots=1" >site/etc/prte-default-hostfile && runs echo hi && printed hi &&
    echo "hwloc_default_cpu_list = 1" >home/.prte/mca-params.conf && test_expect_code 1 runs true &&
    said "mca-params.conf, line 1: hwloc_default_cpu_list = 1: this mpiexec cannot honour"
'
rm -rf home/.prte site && unset OPAL_PREFIX
test_expect_success 'variables come from an env list and a tune file' '
    runs --mca mca_base_env_list "A=1;HOME;B=2=3" -n 1 printenv A B && printed 1 2=3 &&
    printf "# fast\r\n-x A=\"a b\" --mca btl_x 1\r\n\r\nbtl_y = 2\r\n-mca btl_z 3\r\n" >tune &&
    runs --tune tune --mca btl_z 4 -n 1 printenv A OMPI_MCA_btl_{x,y,z} && printed "a b" 1 2 4
'
test_expect_success 'this node goes by its address too, and its names add up' '
    printf "%s\n" "127.0.0.1 slots=1" "::1 slots=1" >hosts && runs --hostfile hosts echo hi && printed hi hi &&
    test_expect_code 1 runs --hostfile hosts --nolocal true && said "nolocal leaves no"
'
test_expect_success 'the spellings of MPICH and Intel MPI' '
    runs -hosts localhost -ppn 2 -genvall -genv A 1 -l -n 1 -env B 2 sh -c "echo \$A\$B" : -n 1 sh -c "echo \$A\$B" &&
    printed "[0] 12" "[1] 1"
'
test_expect_success 'files are preloaded into the working directory, but over no other' '
    mkdir -p in there && head -c 3000000 /dev/urandom >in/deck &&
    runs --oversubscribe -n "$slots" --wdir there --preload-files in/deck cmp in/deck ../in/deck &&
    runs -n 1 --preload-files in/deck true && echo mine >there/in/deck &&
    ! runs -n 1 --wdir there --preload-files in/deck true && grep "a different file has that name" err &&
    test "$(cat there/in/deck)" = mine
'
test_expect_success OMPI5 'the version is that of Open MPI, whose own mpirun warns under Flux' '
    real=$(dirname "$(command -v ompi_info)")/mpirun && runs --version && grep flux-pmix out &&
    test "$(head -n 1 out)" = "$("$real" --version | head -n 1)" &&
    run_bare "$real" --allow-run-as-root --host localhost:2 -n 2 echo hi && printed hi hi &&
    if under_flux; then said "own mpirun, which does not know the nodes"; else test_must_be_empty err; fi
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
    test_expect_success "$command forwards signals, stops on Ctrl-Z, and ends on Ctrl-C" '
        start $command && kill -USR1 $job && eventually has_printed 2 USR1 &&
        kill -USR2 $job && eventually has_printed 2 USR2 &&
        kill -ALRM $job && eventually has_printed 2 ALRM && kill -XCPU $job && eventually has_printed 2 XCPU &&
        kill -TSTP $job && eventually is_in_state T "$(cat pid.1)" && eventually is_in_state T $job &&
        kill -CONT $job && eventually is_in_state SR "$(cat pid.1)" &&
        kill -INT $job && test_expect_code "$(test "$command" = mpirun && echo 1 || echo 130)" wait $job && eventually gone $(cat pid.*)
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
    test_expect_success '-ppn counts the ranks of all programs, and goes round the hosts again' '
        runs -ppn 1 -n 1 "${node[@]}" : -n 2 "${node[@]}" && printed 0@0 1@1 2@2 &&
        runs -ppn 2 -n 3 "${node[@]}" : -n 2 "${node[@]}" && printed 0@0 1@0 2@1 3@1 4@2 &&
        runs -ppn 1 -n 4 "${node[@]}" : -n 2 "${node[@]}" && printed 0@0 1@1 2@2 3@3 4@0 5@1
    '
    test_expect_success 'one that is to wait for the scheduler does, and says so' '
        start mpirun --wait-for-scheduler &&
        { FLUX_PMIX_WAIT_FOR_SCHEDULER=Yes timeout 40 mpirun echo late >late 2>waiting </dev/null & } && second=$! &&
        eventually grep "is waiting for resources" waiting && kill -INT $job && wait $second &&
        test "$(grep -c late late)" = "$slots"
    '
    test_expect_success 'any other starts at once, though all cores are busy or there is no scheduler' '
        holder=$(flux submit -N4 -t 60s sleep 60) && flux job wait-event -t 30 $holder start &&
        runs echo hi && has_printed "$slots" hi && flux cancel $holder && flux queue idle --quiet --timeout=30s &&
        run_bare flux start sh -c "flux module remove sched-simple && mpirun -n 1 echo hi" && printed hi
    '
    test_expect_success 'in a plain job it has the nodes of that job, and they are not taken for busy' '
        run_bare flux run -t 30s -N2 --requires=rank:2-3 sh -c "test \$FLUX_TASK_RANK != 0 ||
            mpirun sh -c \"echo \\\$(flux getattr rank)\"" &&
        has_printed "$cores" 2 && has_printed "$cores" 3 && has_printed $((2 * cores)) .
    '
    test_expect_success 'it has all nodes of an instance with queues, or those of the queue that it is given' '
        printf "%s\n" "resource.noverify = true" "queues.a.requires = [\"a\"]" "queues.b.requires = [\"b\"]" \
            "resource.config = [{hosts = \"n0\", cores = \"0\", properties = [\"a\"]}, {hosts = \"n1\", cores = \"0\", properties = [\"b\"]}]" >queues.toml &&
        run_bare flux start -s2 --test-hosts=n0,n1 --config-path=queues.toml sh -c "flux queue start --quiet --all &&
            mpirun flux getattr rank && mpirun --queue b flux getattr hostname &&
            mpirun --wait-for-scheduler --queue a flux getattr hostname && ! mpirun --queue c true" &&
        printed 0 1 n1 n0 && said "there is no queue c"
    '
    test_expect_success 'no rank runs here with --nolocal, and nodes have numbers' '
        runs --nolocal -N 1 flux getattr rank && printed 1 2 3 && runs --host +n2,localhost flux getattr rank && printed 0 2
    '
    test_expect_success 'children take the cores that are left, on any node' '
        runs -n 1 "$client" launch 1 $((slots - 1)) flux getattr rank && has_printed $((cores - 1)) ^0 && has_printed "$cores" ^3 &&
        runs -n 1 "$client" launch 1 "$slots" true && said "cannot fit" &&
        runs -n 1 --oversubscribe "$client" launch 1 "$slots" true && printed "ended 0"
    '
    test_expect_success 'a child that waits for the scheduler never waits for a node of its parent' '
        runs --wait-for-scheduler --oversubscribe -n 1 "$client" launch 1 $((slots + 1)) true && printed "ended 0" &&
        runs --wait-for-scheduler -n 1 "$client" launch 1 pmix.mapby=node $((slots - 1)) true && said "must do without its parent"
    '
    test_expect_success 'the mpi option of an allocation is the default of its jobs' '
        run_bare flux alloc -t 30s -N2 -o mpi=openmpi@5 sh -c "flux run --env=-FLUX_PMIX* -N2 $mpi layout &&
            ! flux run -o pmi=simple printenv PMIX_RANK" && printed "1 1"
    '
fi

test_done
