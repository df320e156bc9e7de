#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='What each rank is told about its job'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

test_expect_success 'job-wide keys' '
    run -N2 -n3 -o pmix.universe-size=3 "$client" get job pmix.job.size pmix.univ.size pmix.max.size pmix.num.nodes \
        pmix.job.napps pmix.local.size pmix.lpeers pmix.srv.rank pmix.tdir.rmclean &&
    printed "0 3 3 3 2 1 2 0,1 0 true" "1 3 3 3 2 1 2 0,1 0 true" "2 3 3 3 2 1 1 2 1 true"
'
for library in "${libraries[@]}"; do
    test_expect_success "a client of $library finds the number of the program as a key of the job" '
        make -s -B -f "$top/t/src/Makefile" -o mpi client LIBPMIX="$library" &&
        run -N2 -o "pmix.library=$library" ./client get job pmix.appnum && printed "0 0" "1 0"
    '
done
test_expect_success 'keys of a rank' '
    run -N2 -n3 "$client" get self pmix.nodeid pmix.lrank pmix.nrank pmix.appnum pmix.grank &&
    printed "0 0 0 0 0 0" "1 0 1 1 0 1" "2 1 0 0 0 2"
'
# A client on libpmix 4.2.2 finds only the id of its own node.
test_expect_success OMPI5 'the node of a rank is known to all' '
    run -N2 -n3 "$client" get 2 pmix.nodeid && printed "0 1" "1 1" "2 1"
'
test_expect_success 'nodes that share a host name get distinct ones, known to all' '
    host=$(hostname -s) &&
    run -N2 -n3 "$client" get 2 pmix.hname pmix.lrank &&
    test "$(grep -cE "^[012] $host-1[^ ]* 0$" out)" = 3 &&
    run -N2 "$client" get job pmix.nlist &&
    grep -E "^0 $host-0[^,]*,$host-1" out
'
test_expect_success 'the command, its directory and the Omni-Path key' '
    run -N2 "$client" get job pmix.app.argv pmix.wdir pmix.cred &&
    grep -E "^1 $client get job [a-z. ]* $PWD [0-9a-f]{16}-[0-9a-f]{16}$" out &&
    test "$(cut -d" " -f2- out | sort -u | wc -l)" = 1
'
test_expect_success 'the processes and the memory of the node, and how ranks were placed' '
    run -N2 -n3 "$client" get job pmix.lprocs pmix.pmem pmix.rankby &&
    rest="$(($(getconf _PHYS_PAGES) * $(getconf PAGESIZE))) SLOT" &&
    printed {0,1}" 2-of-PMIX_PROC $rest" "2 1-of-PMIX_PROC $rest"
'
test_expect_success OMPI5 'the keys of the node of another rank' '
    run -N2 -n3 "$client" get 0 pmix.lpeers pmix.local.size pmix.node.size pmix.lldr pmix.reinc &&
    printed {0,1,2}" 0,1 2 2 0 0"
'
test_expect_success 'the process ids on the node, also if a rank is quicker than its shell' '
    succeeds -N1 -n2 "$client" pids &&
    spy slow.so -DSPY_SLOW_STORE && succeeds -N1 -n2 -o "pmix.library=$PWD/slow.so" "$client" pids
'
test_expect_success 'the topology' '
    run -n1 "$client" get job pmix.hwlocxml2 &&
    grep -q "type=\"Core\"" out
'
test_expect_success 'the directories exist while the job runs, and not after' '
    run -n1 sh -c "
        $client get job pmix.tmpdir | cut -c3- >dirs &&
        $client get job pmix.nsdir | cut -c3- >>dirs &&
        $client get self pmix.pdir | cut -c3- >>dirs &&
        printenv OMPI_MCA_btl_sm_backing_directory >>dirs &&
        xargs -d \"\\n\" ls -d <dirs" &&
    test "$(wc -l <out)" = 4 &&
    mapfile -t dirs <dirs && absent "${dirs[@]}"
'
test_expect_success 'no two nodes or jobs share a directory for shared memory' '
    run -N2 printenv OMPI_MCA_btl_sm_backing_directory && cp out first &&
    run -N2 printenv OMPI_MCA_btl_sm_backing_directory &&
    test "$(sort -u first out | wc -l)" = 4
'
test_expect_success 'the variables that mpirun sets' '
    run -N2 -n3 -o pmix.universe-size=3 sh -c "echo \$OMPI_COMM_WORLD_RANK \$OMPI_COMM_WORLD_SIZE \
        \$OMPI_COMM_WORLD_LOCAL_RANK \$OMPI_COMM_WORLD_LOCAL_SIZE \$OMPI_COMM_WORLD_NODE_RANK \
        \$OMPI_UNIVERSE_SIZE \$OMPI_COMMAND" &&
    printed "0 3 0 2 0 3 sh" "1 3 1 2 1 3 sh" "2 3 0 1 0 3 sh"
'
test_expect_success 'a command line longer than any variable may be' '
    word=$(head -c 100000 /dev/zero | tr "\0" x) &&
    run -n1 true "$word" "$word"
'
test_expect_success 'the contact variables of an outer launcher do not leak in' '
    (export PMIX_SERVER_URI99=outer PMIX_SERVER_URI41=outer PMIX_NAMESPACE=outer \
        PMIX_SECURITY_MODE=outer PMIX_LAUNCHER_RNDZ_URI=outer PMIX_DSTORE_21_BASE_PATH=outer &&
     succeeds -N2 "$client" barrier && run -n1 "${variables[@]}") &&
    ! grep "^PMIX_.*=outer" out
'
for affinity in on off per-task 'map:1;0'; do
    test_expect_success "CPU set and locality match the binding with cpu-affinity=$affinity" '
        succeeds -N2 -n4 -o "cpu-affinity=$affinity" "$client" binding &&
        succeeds -n1 -o "cpu-affinity=$affinity" "$client" binding
    '
done
test_expect_success 'an unbound rank has no CPU set, and a bound one has' '
    run -n1 -o cpu-affinity=off "$client" get self pmix.cpuset && printed "0 -" &&
    run -n1 -o cpu-affinity=map:1 "$client" get self pmix.cpuset && printed "0 1"
'
test_expect_success 'ranks are told when they outnumber the CPUs, and only then' '
    run -n1 "$client" get job pmix.ndosub && printed "0 -" &&
    if under_flux; then many=--tasks-per-node; else many=--ntasks; fi &&
    run -N1 $many=$(($(nproc) + 1)) "$client" get job pmix.ndosub && grep -x "0 true" out
'

test_expect_success 'a lean job has no keys about remote ranks, and all the others' '
    run -N3 -n3 -o pmix.remote-keys=none "$client" get 1 pmix.lrank && printed "0 -" "1 0" "2 -" &&
    run -N2 -n3 -o pmix.remote-keys=none "$client" get job pmix.job.size pmix.lpeers pmix.num.nodes &&
    printed "0 3 0,1 2" "1 3 0,1 2" "2 3 2 2" &&
    run -N2 -o pmix.remote-keys=none "$client" get job pmix.nlist && grep -E "^1 [^,]+,[^,]+$" out
'
for library in "${libraries[@]}"; do
    test_expect_success "what MPICH asks has one answer with and without remote keys, with $library" '
        for keys in all none; do
            run -N3 -n5 -o "pmix.library=$library" -o pmix.remote-keys=$keys "$client" node_map &&
            printed "(vector,(0,2,2),(2,1,1)) 0,1 2,3 4"{,,,,} || return 1
        done
    '
done
test_expect_success OMPI5 'a job of 1025 ranks is lean only for Open MPI 5' '
    libmpi=$(ldd "$mpi" | awk "/libmpi\\.so/ { print \$3 }") &&
    one_rank=(sh -c "test \$PMIX_RANK != 0 || LD_PRELOAD=\$0 exec $client get 1000 pmix.lrank") &&
    if under_flux; then shape=(-N3 --tasks-per-node=342 -o exit-timeout=none); else shape=(-N3 -n1025); fi &&
    shape+=(-o pmix.line-buffered=0) &&
    limit=200 run "${shape[@]}" "${one_rank[@]}" "" && printed "0 316" &&
    if under_flux; then limit=200 run "${shape[@]}" "${one_rank[@]}" "$libmpi" && printed "0 -"; fi
'

if under_flux; then
    test_expect_success 'the directory of the server and of the job is that of Flux' '
        run -n1 sh -c "$client get job pmix.tmpdir | cut -c3-; printenv PMIX_SERVER_TMPDIR FLUX_JOB_TMPDIR" &&
        test "$(wc -l <out) $(sort -u out | wc -l)" = "3 1"
    '
    test_expect_success 'the job id is that of Flux, and the namespace is ASCII' '
        run -n1 sh -c "$client get job pmix.jobid; printenv FLUX_JOB_ID PMIX_NAMESPACE" &&
        test "$(sed -n 1p out)" = "0 $(sed -n 2p out)" &&
        sed -n 3p out | grep -xE "[a-z0-9-]+@0"
    '
    test_expect_success 'a cyclic taskmap' '
        run -N2 -n4 --taskmap=cyclic "$client" get job pmix.lpeers pmix.mapby &&
        printed "0 0,2 BYNODE" "1 1,3 BYNODE" "2 0,2 BYNODE" "3 1,3 BYNODE"
    '
    test_expect_success 'a manual taskmap, away from the first broker' '
        run -N2 -n3 --requires=rank:2-3 --taskmap="manual:1-2;0" "$client" get self pmix.nodeid pmix.lrank &&
        printed "0 1 0" "1 0 0" "2 0 1"
    '
    test_expect_success '--tasks-per-core' '
        run --cores=2 --tasks-per-core=2 "$client" get job pmix.job.size &&
        printed "0 4" "1 4" "2 4" "3 4"
    '
fi

test_done
