#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='mpiexec on pretend nodes with sockets and GPUs'

if [ -z "${BIGNODE_DIR:-}" ]; then
    BIGNODE_NODES=$([ "$TEST_HOST" = flux ] && echo 2 || echo 0) TEST_IN_FLUX=1 exec "$(dirname "$0")/bignode/bignode" bash "$0" "$@"
fi

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

eval "$(flux-pmix env --mpirun)"

cat >cpus <<'END'
#!/bin/sh
echo "$OMPI_COMM_WORLD_RANK" "$(grep Cpus_allowed_list /proc/self/status | cut -f2)"
END
chmod +x cpus

# bound CPUS...: the ranks of the last launch had these, in their order.
bound () { test "$(sort -n out | cut -d' ' -f2 | xargs)" = "$*"; }

test_expect_success 'ranks really get the CPUs that mpirun gave' '
    grep -v -e "^#" -e " : " -e "refused$" "$top/t/placements/one-node.tsv" | grep -e "^-np" | head -n 25 >table &&
    while IFS=$(printf "\t") read -r flags expected; do
        under_flux && [[ $flags != *--host* ]] && flags+=" --host localhost:*"
        set -f && run_bare mpirun $flags ./cpus && set +f && bound "${expected//0:/}" || return
    done <table
'
test_expect_success 'a rank file names packages and cores' '
    printf "rank 1=localhost slot=1:0-1\nrank 0=+n0 slot=5\n" >ranks &&
    run_bare mpirun --rankfile ranks ./cpus && bound 5,37 16-17,48-49 &&
    echo "rank 2=localhost slot=5" >>ranks && ! run_bare mpirun --rankfile ranks ./cpus && said "rank 2: .*another rank has its CPUs"
'
test_expect_success 'launches that start together take different cores' '
    hold="./cpus; touch up.\$0.\$PMIX_RANK; until test -e done; do sleep 0.05; done" && pids=() &&
    for launch in 1 2 3 4; do
        timeout "$limit" mpirun -n 2 --map-by package:PE=4 sh -c "$hold" $launch >out.$launch </dev/null &
        pids+=($!)
    done &&
    eventually test -e up.1.1 -a -e up.2.1 -a -e up.3.1 -a -e up.4.1 && touch done && wait "${pids[@]}" &&
    test "$(cut -d" " -f2 out.? | sort -u | wc -l)" = 8
'
test_expect_success 'the GPUs that the caller has chosen are kept' '
    CUDA_VISIBLE_DEVICES=3,1 run_bare mpirun -n 1 printenv CUDA_VISIBLE_DEVICES && printed 3,1
'
if under_flux; then
    test_expect_success 'ranks see the GPUs of their node' '
        run_bare mpirun -N 1 printenv CUDA_VISIBLE_DEVICES && printed 0,1,2,3 0,1,2,3
    '
    test_expect_success 'an allocation that has parts of nodes is all that ranks get' '
        holder=$(flux submit -t 60s -n1 -c12 -g1 --requires=rank:0 sleep 60) && flux job wait-event -t 30 "$holder" start &&
        for how in "alloc -N2 -n2 -c8 -g2" "run -N2 -n2 -c8 -g2"; do
            first="test \${FLUX_TASK_RANK:-0} != 0 || mpirun" &&
            run_bare flux $how -t 30s sh -c "$first --map-by ppr:1:package ./cpus" && bound 12-15,44-47 16-19,48-51 0-7,32-39 &&
            run_bare flux $how -t 30s sh -c "$first -N 1 --bind-to none ./cpus" && bound 12-19,44-51 0-7,32-39 &&
            run_bare flux $how -t 30s sh -c "$first -N 1 printenv CUDA_VISIBLE_DEVICES" && printed 1,2 0,1 || return
        done && flux cancel "$holder"
    '
    test_expect_success 'a launch that waits for the scheduler is bound within the cores that it gets' '
        flux queue idle --quiet --timeout=30s &&
        run_bare mpirun --wait-for-scheduler -n 2 --map-by slot:PE=2 ./cpus && bound 0-1,32-33 2-3,34-35 &&
        ! run_bare mpirun --wait-for-scheduler --cpu-set 1,2 true && said "cannot choose its CPUs"
    '
fi

test_done
