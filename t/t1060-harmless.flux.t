#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Jobs that plain Flux or mpirun runs, and that installing the plugin must not break'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

launcher=(flux run -t "${limit}s")
initrc=$FLUX_SHELL_RC_PATH/pmix.lua
[ -z "${TEST_OPEN_MPI_4:-}" ] || test_set_prereq CONDA

# without_us COMMAND...
without_us () { FLUX_SHELL_RC_PATH='' "$@"; }

# with_rc LUA COMMAND...: with that in place of our rc file.
with_rc () { mkdir -p own && echo "$1" >own/own.lua && FLUX_SHELL_RC_PATH=$PWD/own "${@:2}"; }

test_expect_success 'under the usual limit on descriptors, a node serves 256 ranks, which get that limit' '
    (ulimit -Sn 1024 && limit=150 && launcher=(flux run -t 150s) && for option in pmi=pmix verbose=0; do
        run -N1 --tasks-per-node=256 -o $option sh -c "ulimit -Sn && exec $client exchange 8" &&
        test "$(grep -cx 1024 out)" = 256 && grep -x done out || return 1
    done &&
    run -N1 -o pmix.spawn=inside --rlimit=nofile=100 "$client" spawn_plain 1 sh -c "ulimit -Sn" && printed done 100)
'
test_expect_success 'a limit on the size of files is for the tasks alone' '
    run -N2 --rlimit=fsize=0 sh -c "ulimit -f" && printed 0 0 &&
    succeeds -N2 --rlimit=fsize=0 "$client" exchange 10 && succeeds -N2 -o pmi=pmix --rlimit=fsize=0 "$client" exchange 10
'

test_expect_success 'the exit-timeout of a site holds if its rc file comes between the plugin and ours' '
    cat >initrc.lua <<-END &&
	plugin.load { file = "$plugin" }
	shell.options["exit-timeout"] = shell.options["exit-timeout"] or "1s"
	source "$initrc"
	END
    ! without_us run -N2 -o "initrc=$PWD/initrc.lua" sh -c "test \$FLUX_TASK_RANK = 1 || sleep 30" && grep "exit-timeout=1s" err
'
# submit NAME ARG...: starts a job whose second task fails, while the first would run for a minute.
submit () { flux submit -t 90s -N2 -n2 --output="$1" "${@:2}" sh -c 'test $FLUX_TASK_RANK = 0 || exit 3; exec sleep 60' >"$1.id"; }
test_expect_success 'a job has an exit timer if only its first node has the plugin, if our start fails, or if we are replaced' '
    first_only="if shell.info.rank == 0 then dofile [[$initrc]] end" && mkdir -p first && echo "$first_only" >first/first.lua &&
    FLUX_SHELL_RC_PATH=$PWD/first submit standing-by && FLUX_SHELL_RC_PATH=$PWD/first submit asked -o pmi=pmix &&
    echo "plugin.register { name = [[early]], handlers = {{ topic = [[shell.init]], fn = function ()
        shell.unsetenv [[FLUX_JOB_TMPDIR]] end }} }; dofile [[$initrc]]" >broken.lua &&
    without_us submit broken -o "userrc=$PWD/broken.lua" &&
    echo "plugin.register { name = [[pmix]], handlers = {{ topic = [[shell.init]], fn = function () end }} }" >other.lua &&
    submit replaced -o "userrc=$PWD/other.lua" &&
    for name in standing-by asked broken replaced; do
        ! flux job status "$(cat $name.id)" && grep "rank 1 on .*exit-timeout=30s ha. expired" $name || return 1
    done && grep "this job cannot use PMIx" broken
'
test_expect_success 'nobody waits for a node without the plugin, and a rank that needs it is told' '
    for nodes in "== 0" "~= 0" "~= 1"; do
        some="if shell.info.rank $nodes then dofile [[$initrc]] end" &&
        with_rc "$some" run -N3 -o pmi=pmix echo fine && printed fine fine fine && test_must_be_empty err &&
        ! with_rc "$some" run -N3 sh -c "test -z \"\$PMIX_RANK\" || exec $client barrier; exec sleep 30" &&
        grep -E "flux-pmix does not run there|does not run flux-pmix" err || return 1
    done
'
test_expect_success 'with an exit-timeout, survivors run until they wait for a dead rank' '
    for timeout in none 10m; do
        ends_with 137 -N2 -n2 -o exit-timeout=$timeout "$mpi" trials finalize && printed saved &&
        said "rank 1 on .*the others run on" && said "rank 1 on .*1 rank was waiting for it" || return 1
    done &&
    ends_with 137 -N2 -n2 "$mpi" trials finalize && test_must_be_empty out
'
test_expect_success OMPI5 'also if they wait for its message' '
    ! run -N1 -n2 -o exit-timeout=none -o pmix.stall-warning=1s "$mpi" trials receive && printed saved &&
    said "the remaining ranks wait for one that has ended"
'

test_expect_success OMPI5 'a sweep is pointed out, unless one job has been asked for or all arguments are alike' '
    for shape in "-N1 -n2" "-N4 -n4"; do
        run $shape sh -c "$mpi layout case\$((FLUX_TASK_RANK == FLUX_JOB_SIZE - 1)); true" && said . &&
        said "have different arguments.* -o pmi=off .* -o mpi=openmpi@5" || return 1
    done &&
    run -N2 "$mpi" layout "case{{task.id}}" && said "ranks 0 and 1 have different arguments" &&
    run -N2 -o mpi=openmpi@5 "$mpi" layout "case{{task.id}}" && test_must_be_empty err &&
    run -N2 -n4 sh -c "$mpi layout same; true" "wrapper{{task.id}}" && test_must_be_empty err
'

test_expect_success CONDA 'Open MPI 4 with its own PMIx 3 runs as quietly as without us, and needs no libpmix of ours' '
    "$TEST_OPEN_MPI_4/bin/mpicc" "$top/examples/hello.c" -o hello4 && (export OMPI_MCA_btl=self,vader,tcp &&
    run -N2 -n4 env ./hello4 && grep "rank 3 of 4" out && test_must_be_empty err &&
    with_rc "shell.options.pmix = { library = [[/no/such]] }; dofile [[$initrc]]" run -N2 env ./hello4 &&
    grep "rank 1 of 2" out && test_must_be_empty err &&
    run -N2 -n4 -o pmi=pmix ./hello4 && grep "rank 3 of 4" out && test_must_be_empty err)
'
test_expect_success 'the OMPI_MCA_pmix of a user stays, unless the job is known to use Open MPI 5' '
    OMPI_MCA_pmix=flux run -N2 printenv OMPI_MCA_pmix && printed flux flux &&
    ! OMPI_MCA_pmix=flux run -N2 -o mpi=openmpi@5 printenv OMPI_MCA_pmix
'
test_expect_success CONDA,OMPI5 'at a site whose pmi lacks simple, MPICH starts as it did, and so does Open MPI 5' '
    gcc -I"$TEST_MPICH/include" "$top/examples/hello.c" "$TEST_MPICH/lib/libmpi.so" -Wl,-rpath,"$TEST_MPICH/lib" -o hello-mpich &&
    site="shell.options.pmi = shell.options.pmi or [[cray-pals]]" && (export UCX_TLS=self,sm,tcp UCX_NET_DEVICES=lo &&
    run -N2 ./hello-mpich && grep "rank 1 of 2" out &&
    with_rc "$site" run -N2 env ./hello-mpich && sort out >baseline &&
    with_rc "$site; dofile [[$initrc]]" run -N2 env ./hello-mpich && sort out | test_cmp baseline -) &&
    with_rc "$site; dofile [[$initrc]]" run -N2 env "$mpi" layout && printed "1 1"
'

test_expect_success 'no pager waits for a key, and each prints all that it has' '
    seq 500 >notes && (export TERM=xterm PAGER=less &&
    run -n1 -o pmi=pmix sh -c "test -t 1 && git -c core.pager=less diff --no-index /dev/null notes; echo end" &&
    test "$(wc -l <out)" -gt 500 &&
    run -n1 -o pmi=pmix sh -c "less notes; more notes; read -r key <&1; read -r key <&2; echo end" &&
    test "$(grep -ac 500 out)" = 2 && grep -a end out)
'
test_expect_success 'nor at the terminal from which Flux was started' '
    TERM=xterm run_bare script -qec "flux start flux run -t 20s -o pmi=pmix sh -c \"less notes; echo end\"" /dev/null && grep -a end out
'
test_expect_success 'the options of the watch give a job no terminal and no variable of mpirun' '
    run -N2 -o pmix.stall-warning=10m -o pmix.on-deadlock=end -o pmix.stacks sh -c "! test -t 1 && ! printenv OMPI_COMM_WORLD_SIZE" &&
    test_must_be_empty err && ! run -N2 -o pmix.stall-warning=soon true && grep "cannot be \"soon\"" err &&
    run -n1 -o pmix.stall-warning=10m true && test_must_be_empty err &&
    run -n1 -o pmi=simple -o pmix.hold true && said "pmix.hold has no effect"
'
test_expect_success OMPI5 'a crash under the mpirun of a task prints its trace' '
    ulimit -c 0 && for option in verbose=0 mpi=openmpi@5; do
        run -N1 -n2 -o $option sh -c "test \$FLUX_TASK_RANK = 1 ||
            mpirun --allow-run-as-root --oversubscribe --host localhost:4 -n 4 $mpi bad_pointer; true" &&
        grep "Signal: Segmentation fault" err && ! grep -i "failed to open" err || return 1
    done
'
test_expect_success 'a job that stands by gets just the variables that docs/site.md lists' '
    without_us run -N2 bash -c "compgen -e" && sort -u out >theirs && run -N2 bash -c "compgen -e" && sort -u out >ours &&
    comm -13 theirs ours >actual &&
    sed -n "/^## Before a job connects/,/^## /p" "$top/docs/site.md" | grep "^| .[A-Z]" | cut -d"|" -f2 |
        grep -oE "[A-Z][A-Za-z0-9_]+" | sort -u | comm -23 - theirs >expected && test_cmp expected actual
'

test_expect_success 'the mpi of an instance reaches its jobs at a site that sets pmi, and may opt out' '
    site="shell.options.pmi = shell.options.pmi or [[cray-pals,simple]]; dofile [[$initrc]]" &&
    with_rc "$site" run_bare flux alloc -t 40s -N1 -o mpi=openmpi@5 sh -c "
        flux run printenv OMPI_COMM_WORLD_SIZE && ! flux run -o pmi=simple printenv PMIX_RANK" && printed 1 &&
    with_rc "$site" run_bare flux alloc -t 40s -N1 -o mpi=openmpi@4 sh -c "
        ! flux run -n2 printenv PMIX_RANK && flux run -o mpi=openmpi printenv PMIX_RANK" && printed 0
'
test_expect_success 'the doctor finds that a job would get no PMIx, and approves it with the option' '
    site="shell.options[ [[pmix-default]] ] = [[off]]; dofile [[$initrc]]" &&
    with_rc "$site" test_expect_code 1 run_bare flux-pmix doctor "$mpi" && grep "^PROBLEM plugin .*gets no PMIx" out &&
    grep pmix-default out && with_rc "$site" run_bare flux-pmix doctor -o mpi=openmpi@5 "$mpi"
'

test_done
