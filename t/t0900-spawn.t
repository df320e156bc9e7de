#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Spawn. Under Flux these parents have no idle cores, and without it they do.'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

here=/${PWD##*/}
export MARK='a b %s'

# has_jobs COUNT: Flux lists this many active jobs. Its list lags behind the jobs themselves.
has_jobs () { test "$(flux jobs -no '{id}' | wc -l)" = "$1"; }

test_expect_success 'children get the environment and directory, and print into the output' '
    run -N2 -n2 "$mpi" spawn 2 MARK && printed done "child "{0,1}"/2 app 0 in $here with $MARK" &&
    test_must_be_empty err
'
test_expect_success 'they get the options, and a directory of their own for shared memory' '
    run -n1 -o pmix.signals=default "$mpi" spawn 1 UCX_ERROR_SIGNALS && grep "with" out && ! grep SIGILL out &&
    run -n1 sh -c "echo \$OMPI_MCA_btl_sm_backing_directory; exec $mpi spawn 1 OMPI_MCA_btl_sm_backing_directory" &&
    test "$(grep -o "/[^ ]*flux-pmix-.*" out | sort -u | wc -l)" = 2
'
test_expect_success 'they keep a PMI_ setting that the user made' '
    PMI_SETTING=kept run -n1 "$mpi" spawn 1 PMI_SETTING && grep "with kept$" out
'
test_expect_success 'several programs, each with its number, arguments and directory' '
    mkdir other && run -N2 -n2 "$mpi" spawn_multiple &&
    printed done "child 0/3 app 0 in $here with -" "child "{1,2}"/3 app 1 in /other with $MARK"
'
test_expect_success 'the host hint' '
    run -N2 -n2 "$client" get 1 pmix.hname && second=$(cut -d" " -f2 out | head -n 1) &&
    if under_flux; then
        run -N2 -n2 --requires=rank:2-3 "$mpi" spawn 1 FLUX_URI host "$second:1" && grep "local-3$" out
    else
        run -N2 -n2 "$mpi" spawn 1 PMIX_HOSTNAME host "$second:1" && grep "with $second$" out
    fi
'
test_expect_success 'repeated, concurrent and nested spawns' '
    run -N2 -n2 "$mpi" family 2 2 && printed "depth 2"{,} "depth 1"{,,,} "depth 0"{,,,} && test_must_be_empty err
'
test_expect_success 'plain PMIx clients spawn, and read across jobs without connecting' '
    succeeds -n1 "$client" beget
'
test_expect_success 'children that are handed the whole environment still know who they are' '
    run -n1 "$client" hand_down OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE && printed done 0 1 2 2 &&
    if under_flux; then
        run -n1 "$client" hand_down FLUX_TASK_RANK FLUX_JOB_SIZE && printed done 0 1 2 2
    fi
'
# Open MPI 4 tells only the root.
if test_have_prereq OMPI5; then told=2; else told=1; fi
test_expect_success 'a spawn that cannot work is an error for its caller, with its cause' '
    touch go &&
    run -N$told -n$told "$mpi" refused 1 /no/such/program && grep -x done out &&
    said "cannot start /no/such/program, spawned by rank 0: .*No such file" &&
    run -n1 "$mpi" refused 1 true wdir /no/such/dir && said "working directory /no/such/dir does not exist" &&
    run -n1 "$mpi" refused 1 true host no-such-host && said "cannot start true, spawned by rank 0: "
'
test_expect_success 'so is an argument that is not UTF-8' '
    run -n1 "$client" raw_spawn && printed done && said "caf.xe9. is not UTF-8"
'
test_expect_success 'so is a child that ends without MPI_Init' '
    run -n1 "$mpi" refused 1 true && grep -x done out && said "waited to connect to a job that has ended" &&
    run -n1 "$mpi" refused 1 false && grep -x done out && said "false, spawned by rank 0.*(status|code) 1"
'
test_expect_success 'a child that dies ends a parent that waits for it' '
    rm -f ./*.pid && ends_with 137 -n1 "$mpi" pair wait crash &&
    grep "spawned by rank 0 as job .*, failed" err && said "to which this job is connected, failed"
'
test_expect_success 'a parent that dies takes its child along' '
    rm -f ./*.pid && ends_with 137 -n1 "$mpi" pair crash wait && eventually gone "$(cat child.pid)"
'
test_expect_success 'a child outlasts the ranks of its parent, and its output and failure still count' '
    rm -f go ./*.pid && in_background -N2 -n2 "$mpi" pair leave late &&
    eventually test -s parent.pid && eventually gone "$(cat parent.pid)" && touch go &&
    ! finished && printed "late output" && grep "failed: .*3" err
'
test_expect_success 'children do not outlive a cancelled parent' '
    rm -f ./*.pid && in_background -n1 "$mpi" pair wait wait && eventually test -s child.pid &&
    if under_flux; then
        eventually has_jobs 2 && flux cancel "$(flux jobs -no {id} | tail -n 1)"
    else
        kill -TERM $job
    fi &&
    ! finished && gone "$(cat child.pid)"
'
test_expect_success 'the universe is as an option says' '
    run -n2 -o pmix.universe-size=1 "$mpi" environment && printed "0 0 2" "1 0 2" &&
    run -n1 -o pmix.universe-size=5 "$mpi" environment && printed "0 0 5" &&
    if under_flux; then cores=$(flux resource list -s up -no {ncores}); else cores=$(nproc); fi &&
    run -n1 -o pmix.universe-size=instance "$mpi" environment && printed "0 0 $cores"
'
test_expect_success 'an mpi4py pool works from one rank, twice in a row' '
    run -n1 -o pmix.universe-size=3 "$TEST_PYTHON" "$top/t/src/pool.py" && printed "2 55" "2 55"
'

if under_flux; then
    test_expect_success 'with no free cores, spawn gives up after pmix.spawn-timeout' '
        rm -f go refused && hog=$(flux submit -t 60s -N3 --exclusive --wait-event=start sleep 60) &&
        in_background -N1 -n1 -o pmix.spawn-timeout=1s "$mpi" refused $(($(nproc) + 1)) true &&
        eventually test -e refused && flux cancel $hog && touch go && finished &&
        said "no cores came free within 1 s \(pmix.spawn-timeout\)" &&
        eventually has_jobs 0
    '
    test_expect_success 'late output of a child, and its failure, reach an output file too' '
        rm -f go ./*.pid && in_background -N2 -n2 --output=file "$mpi" pair leave late &&
        eventually test -s parent.pid && eventually gone "$(cat parent.pid)" && touch go &&
        ! finished && grep -x "late output" file && grep "failed: .*3" file && ! grep -i "segm\|lost" err file
    '
fi

test_done
