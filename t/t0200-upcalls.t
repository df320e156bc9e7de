#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Fences, direct modex, abort, log, clean-up and events'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

test_expect_success 'a barrier on one node, and on four' '
    succeeds -N1 -n2 "$client" barrier &&
    succeeds -N4 -n8 "$client" barrier
'
test_expect_success 'a fence collects a megabyte from each rank' '
    succeeds -N4 -n7 "$client" exchange 1000000
'
for library in "${libraries[@]}"; do
    test_expect_success "after fences of the same data, what is put later arrives, in subsets too, with $library" '
        succeeds -N4 -n8 -o "pmix.library=$library" "$client" repeat 3 5000 later
    '
    test_expect_success "a node that has not collected gets the data in the next fence, with $library" '
        run -N3 -n3 -o "pmix.library=$library" "$client" abstain && grep -x done out
    '
    test_expect_success "a node gets the data of a fence that its rank has not waited for, with $library" '
        rm -f abandoned completed && succeeds -N2 -n2 -o "pmix.library=$library" "$client" abandon
    '
    # The other nodes' data is 30 MB in all. libpmix 4.2 also leaks 10 MB of the node's own.
    test_expect_success "a server keeps no copy of data that stays the same from fence to fence, with $library" '
        run -N4 -n4 -o "pmix.library=$library" "$client" growth 500 20000 0 && cat out &&
        test "$(cat out)" -lt 15000
    '
done
[[ ${libraries[-1]} != */pmix6/* ]] || test_set_prereq PMIX6
test_expect_success PMIX6 'nor of data that changes, with a libpmix that does not leak it' '
    run -N4 -n4 -o "pmix.library=${libraries[-1]}" "$client" growth 500 20000 1 && cat out && test "$(cat out)" -lt 15000
'
test_expect_success 'overlapping fences run at once' '
    succeeds -N4 -n6 "$client" ring_fences
'
test_expect_success 'a fence times out, and the next one is in step' '
    succeeds -N4 -n4 "$client" timeout
'
test_expect_success 'a get waits for a first and for a later commit' '
    succeeds -N2 -n2 "$client" late_commits
'
test_expect_success 'a node with no ranks left answers gets, with NOT_FOUND for missing keys' '
    succeeds -N3 -n3 sh -c "$client get_from_ended && touch ended.\$PMIX_RANK"
'
test_expect_success 'a get times out' '
    succeeds -N2 -n2 "$client" get_timeout
'
test_expect_success 'a required directive that is unknown is refused, and named' '
    run -N2 -n2 "$client" required && printed done &&
    test "$(grep -o "refused .*: its required directive pmix.unheard.of" err | sort -u | wc -l)" = 8
'

test_expect_success 'abort gives its code and message, and the last output arrives' '
    ends_with 42 -N2 -n4 "$client" abort 42 "100% %s %n broken" &&
    said "rank 3 called abort with code 42: 100% %s %n broken" &&
    printed "last words"
'
test_expect_success 'abort by the only rank, which then exits with 0' '
    ends_with 7 -n1 "$client" abort 7 alone
'
test_expect_success 'a code that is 0 in eight bits is still a failure' '
    ends_with 1 -n2 "$client" abort 256 wide
'
test_expect_success 'MPI_Abort' '
    ends_with 5 -N2 -n4 "$mpi" abort 5 &&
    said "rank 3 on .* aborted the job with code 5"
'
test_expect_success 'logged text goes to the output of its rank' '
    run -N2 -n2 --label-io "$client" log "a %s message" &&
    printed "0: done" "1: logged to stdout" &&
    said "^1: a %s message$"
'
test_expect_success 'a file registered for clean-up is removed after a kill' '
    test_expect_code 137 run -n1 "$client" cleanup "$PWD/litter" &&
    printed registered && absent litter
'
test_expect_success 'an event is logged once' '
    run -N3 -n3 "$client" notify namespace "50% done" &&
    said "notify source=flux-[0-9-]+@0\.1 event-status=-3001 50% done$"
'

test_done
