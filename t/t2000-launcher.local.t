#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='flux-pmix run'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

test_expect_success 'the exit status is the highest of the ranks, with 128 added for a signal' '
    test_expect_code 2 run -N2 -n3 sh -c "exit \$PMIX_RANK" &&
    test_expect_code 137 run -n1 sh -c "kill -KILL \$\$" &&
    test_expect_code 162 run -n1 sh -c "kill -34 \$\$"
'
test_expect_success 'a program that is missing or not executable' '
    test_expect_code 127 run -N2 ./missing && said "cannot run ./missing" &&
    touch plain && test_expect_code 126 run -N2 ./plain
'
test_expect_success 'bad arguments are named' '
    test_expect_code 1 run -N3 -n2 true && said "2 ranks cannot fill 3 nodes" &&
    test_expect_code 1 run -o cpu-affinity=socket true && said "per-task" &&
    test_expect_code 2 run -n0 true && said ntasks
'
test_expect_success 'arguments after the program are its own, byte for byte' '
    run -n1 printf "%s\n" -N2 --label-io "$(printf "\377")" &&
    printed -N2 --label-io "$(printf "\377")"
'
test_expect_success 'lines are labelled and kept whole' '
    run -N2 -n4 --label-io sh -c "printf a; seq 2000; echo oops >&2" &&
    test "$(grep -cxE "[0-3]: (a1|[0-9]+)" out)" = 8000 &&
    said "^3: oops$"
'
test_expect_success 'standard input goes to rank 0 alone' '
    echo text | timeout 30 flux-pmix run -N2 -n3 --label-io cat >out && printed "0: text"
'
test_expect_success 'a closed output ends the job' '
    { timeout 30 flux-pmix run -n2 yes; echo $? >status; } | head -n 1 &&
    test "$(cat status)" = 141
'
test_expect_success 'a job ends even if SIGCHLD was ignored' '
    test_expect_code 3 run_bare env --ignore-signal=CHLD flux-pmix run -N2 sh -c "exit 3"
'
test_expect_success 'under nohup, a hang-up is ignored' '
    test_expect_code 143 run_bare nohup flux-pmix run sh -c "
        launcher=\$(ps -o ppid= -p \$PPID) && kill -HUP \$launcher && kill -TERM \$launcher && exec sleep 30"
'
for signal in TERM KILL; do
    test_expect_success "SIG$signal ends a job whose output nobody reads" '
        rm -f pipe node && mkfifo pipe && exec 9<>pipe &&
        { flux-pmix run sh -c "head -c 100000 /dev/zero; echo \$PPID >node; exec yes" >pipe 9<&- & } &&
        eventually test -s node && kill -$signal $! && eventually gone $! "$(cat node)"
    '
    exec 9<&-
done

# Starts a job whose ranks each leave a daemon, and notes all of its processes and directories.
start_job () {
    rm -f pids.* dirs && mkdir -p tmp || return
    TMPDIR=$PWD/tmp env --default-signal=INT flux-pmix run -N2 -n2 sh -c "$1"'
        printenv OMPI_MCA_btl_sm_backing_directory | xargs dirname >>dirs
        setsid sleep 60 & echo $! $$ $PPID >new.$PMIX_RANK && mv new.$PMIX_RANK pids.$PMIX_RANK
        exec sleep 60' 2>err &
    job=$!
    eventually test -e pids.0 -a -e pids.1
}
nothing_left () {
    # shellcheck disable=SC2046
    gone $(cat pids.*) && absent $(cat dirs) tmp/*
}

test_expect_success 'Ctrl-C ends the job and leaves nothing' '
    start_job "" && kill -INT $job && test_expect_code 130 wait $job && nothing_left
'
test_expect_success 'ranks that ignore it are killed' '
    start_job "trap \"\" INT;" && kill -INT $job && test_expect_code 130 wait $job && nothing_left
'
test_expect_success 'killing the launcher leaves nothing' '
    start_job "" && kill -KILL $job && eventually nothing_left
'
test_expect_success 'a daemon does not outlive a job that ends by itself' '
    run -n1 sh -c "setsid sleep 60 & echo \$!" && gone "$(cat out)"
'

test_done
