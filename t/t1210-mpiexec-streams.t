#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='The input and output of mpiexec'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

eval "$(flux-pmix env --mpirun)"

launch () { timeout -k 5 "$limit" mpirun "$@"; }

# Under Flux, the ranks are on two nodes.
two=(-n 2 --map-by node)

test_expect_success 'any bytes pass unchanged, in and out, far beyond what Flux takes' '
    head -c 30M /dev/urandom >deck && launch "${two[@]}" --stdin 1 cat <deck >copy && cmp deck copy &&
    launch -n 1 sh -c "cat >&2" <deck 2>copy && cmp deck copy
'
test_expect_success 'output does not end at 1 GiB' '
    test "$(limit=200 launch -n 1 sh -c "head -c 1100M /dev/zero >&2" 2>&1 </dev/null | wc -c)" = $((1100 << 20))
'
test_expect_success 'lines stay whole and in order, and the last needs no newline' '
    launch "${two[@]}" --output rank seq 100000 >out </dev/null && seq 100000 >expected &&
    for rank in 0 1; do sed -n "s/^.$rank.<stdout>: //p" out | cmp - expected || return; done &&
    launch "${two[@]}" --merge-stderr-to-stdout sh -c "printf abc >&2" >out </dev/null && test "$(cat out)" = abcabc
'
test_expect_success 'raw output arrives before its line ends' '
    { launch -n 1 --output :raw sh -c "printf prompt; until test -e seen; do sleep 0.05; done" >raw </dev/null & } &&
    eventually grep prompt raw && touch seen && wait $!
'
test_expect_success 'output gets the time, or a directory' '
    launch -n 1 --timestamp-output --tag-output echo hi </dev/null | grep -x "\[... ... .. ..:..:.. ....\]\[1,0\]<stdout>: hi" &&
    launch "${two[@]}" --output dir=logs:nocopy sh -c "echo o\$PMIX_RANK; echo e >&2" >out 2>&1 </dev/null && test_must_be_empty out &&
    test "$(cat logs/*/rank.1/stdout logs/*/rank.0/stderr | xargs)" = "o1 e"
'

# Writes 64 MB, and notes how many of them it has got rid of.
cat >writer <<'END'
#!/bin/sh
for count in $(seq 64); do head -c 1M /dev/zero && echo "$count" >>written; done
END
chmod +x writer

# stalled FILE: it has stopped growing.
stalled () { test -s "$1" && before=$(wc -l <"$1") && sleep 1 && test "$(wc -l <"$1")" = "$before"; }

test_expect_success 'a reader that pauses holds the ranks up, and then gets everything' '
    mkfifo pipe && echo 0 >written && { launch -n 1 ./writer >pipe </dev/null & } && exec 9<pipe &&
    eventually stalled written && test "$(wc -l <written)" -lt 8 && test "$(wc -c <&9)" = $((64 << 20)) && wait $!
'
test_expect_success 'a rank that pauses holds the writer of its input up' '
    echo 0 >written && { ./writer | launch -n 1 sh -c "until test -e read; do sleep 0.05; done; wc -c" >out & } &&
    eventually stalled written && test "$(wc -l <written)" -lt 8 && touch read && wait $! && printed $((64 << 20))
'
test_expect_success 'a signal ends it though nobody reads' '
    echo 0 >written && { mpirun -n 1 sh -c "echo \$\$ >pid; exec ./writer" >pipe </dev/null & } && exec 9<pipe &&
    eventually stalled written && kill -TERM $! && eventually gone $! "$(cat pid)"
'
exec 9<&-
test_expect_success 'the last words of a failed job wait for a slow reader' '
    { head -c 65536 /dev/zero && launch -n 1 sh -c "echo; sleep 0.2; echo last words; touch said; exec sleep 30" \
        : -n 1 sh -c "until test -e said; do sleep 0.05; done; exit 3" </dev/null 2>err; } |
        { eventually test -e said && sleep 3 && tail -n 1; } >out && printed "last words" && said "rank 1 on .* exited with code 3"
'
test_expect_success 'a job outlives a few writes to a closed pipe, and not many' '
    { launch -n 1 sh -c "echo a; until test -e closed; do sleep 0.05; done; echo b; touch outlived" </dev/null; echo $? >status; } |
        { head -n 1 && exec <&- && touch closed; } && test "$(cat status)" = 0 && test -e outlived &&
    { launch -n 1 sh -c "for _ in \$(seq 600); do echo a; sleep 0.05; done" </dev/null 2>err; echo $? >status; } | head -n 1 &&
    test "$(cat status)" = 1 && said "cannot write to stdout"
'
test_expect_success 'a rank may leave its input unread' '
    seq 5000000 | launch -n 1 head -n 1 >out && printed 1
'
drive () { timeout -k 5 "$limit" python3 "$top/t/src/driver.py" "$@" >out 2>err; }

test_expect_success 'a non-blocking pipe that runs empty has not ended' '
    drive nonblocking_input mpirun -n 1
'
test_expect_success 'its own messages wait for a full non-blocking pipe too' '
    drive full_output mpirun --display-map -x UNSET -n 1 echo hi && grep "UNSET names" out && grep "rank: 0" out && grep -x hi out &&
    test_expect_code 1 drive full_output mpirun --no-such-flag && grep no-such-flag out &&
    ! drive full_output mpirun -n 1 false && grep "rank 0 on .* exited with code 1" out
'
test_expect_success 'input goes on after Ctrl-Z, bg and fg' '
    drive job_control mpirun -n 1
'
test_expect_success 'a terminal that hangs up has ended' '
    drive closed_terminal mpirun -n 1
'
test_expect_success 'input that breaks off fails the job, and input that was never readable does not' '
    test_expect_code 1 drive broken_input mpirun -n 1 && said "cannot read the rest of stdin: Connection reset" &&
    launch -n 1 cat 0>/dev/null 2>err && test_must_be_empty err &&
    launch -n 1 cat <. 2>err && said "the job gets no input.*Is a directory"
'
test_expect_success 'a full disk fails the job' '
    test_expect_code 1 launch -n 1 echo hi >/dev/full 2>err </dev/null && said "No space left"
'
test_expect_success 'the output of children comes the same way' '
    launch -n 1 --tag-output "$client" launch 1 1 seq 200000 >out </dev/null && test "$(grep -c "^.1,0.<stdout>: [0-9]*$" out)" = 200000
'

test_done
