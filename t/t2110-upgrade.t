#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Jobs go on when their installation is replaced or removed'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=t/hangs.sh
. "$top/t/hangs.sh"

export PATH=$PWD/prefix/bin:$PATH FLUX_SHELL_RC_PATH=$PWD/prefix/etc/flux/shell/lua.d

remove () { rm -r prefix; }
replace () { remove && mkdir -p prefix/bin && cp /bin/false prefix/bin/flux-pmix; }

# outlives CHANGE OPTIONS ARG...: the MPI program of a job starts only after that change to its installation.
outlives () {
    rm -rf prefix go ready.* && cp -a "$TEST_STAGE" prefix && sed -i "s|$TEST_STAGE|$PWD/prefix|" "$FLUX_SHELL_RC_PATH/pmix.lua" &&
    read -ra options <<<"$2" &&
    in_background -N2 "${options[@]}" sh -c 'touch ready.$PMIX_RANK; until test -e go; do sleep 0.05; done; exec "$@"' - "$mpi" "${@:3}" &&
    eventually test -e ready.0 -a -e ready.1 && "$1" && touch go
}

for change in remove replace; do
    test_expect_success "after a $change, a job starts MPI and spawns" '
        outlives $change "-o pmix.spawn=$(under_flux && echo inside || echo job)" spawn 2 NONE && finished && grep -x done out
    '
    test_expect_success "after a $change, a job says where it hangs" '
        outlives $change "${eager[*]} -o pmix.on-stall=end" unsent && ! finished && said "MPI_Waitall .*$(place unsent)"
    '
done

test_done
