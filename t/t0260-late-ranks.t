#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='A rank reaches a collective just as that times out'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

# shape NODES: 32 ranks in all.
shape () { if under_flux; then echo "-N$1 --tasks-per-node=$((32 / $1)) -o cpu-affinity=off"; else echo "-N$1 -n32"; fi; }

# agree CALL ROUNDS ARG...: in each round, the four members of each of eight groups get one result.
agree () {
    run "${@:3}" ./client just_late "$1" "$2" 4 && test_must_be_empty err &&
    test "$(wc -l <out)" = $((32 * $2)) && test "$(sort -u out | wc -l)" = $((8 * $2))
}

for library in "${libraries[@]}"; do
    test_expect_success "all members of a fence, a connect and a group get one result, with $library" '
        make -s -B -f "$top/t/src/Makefile" -o mpi client LIBPMIX="$library" &&
        agree fence 4 $(shape 2) && agree connect 2 $(shape 2) && agree connect 3 $(shape 1) && agree group 2 $(shape 2)
    '
done
test_expect_success 'when the hook has lost track, no rank gets success without data, and the job says why it ends' '
    spy blind.so -DSPY_UNSEEN && rm -f given-up &&
    ends_with 1 $(shape 2) -o "pmix.library=$PWD/blind.so" "$client" time_out fence &&
    grep "a fence has failed (Timeout), and libpmix would tell only one rank" err && ! grep SUCCESS err &&
    run $(shape 1) -o "pmix.library=$PWD/blind.so" "$client" just_late fence 3 4 && test "$(grep -c SUCCESS out)" = 96
'

test_done
