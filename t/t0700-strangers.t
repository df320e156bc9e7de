#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Only the owner of a job reaches its servers'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

stranger=(setpriv --reuid=54321 --regid=54321 --clear-groups)

# The stranger needs a client that it may read, with a library that it may read too.
test_expect_success 'build a client for the stranger' '
    system_library=$(pkg-config --variable=libdir pmix)/libpmix.so &&
    make -s -f "$top/t/src/Makefile" -o mpi client LIBPMIX="$system_library" && chmod -R a+rX .
'

# Starts a job of two nodes whose rank 1 has not connected yet, so that its place is free.
start_job () {
    rm -f go host.* contact &&
    in_background -N2 -o "pmix.library=$1" sh -c "
        test \$PMIX_RANK = 0 || env | grep ^PMIX_ >contact
        echo \$PPID >new.\$PMIX_RANK && mv new.\$PMIX_RANK host.\$PMIX_RANK
        for i in \$(seq 600); do test \$PMIX_RANK = 0 -o -e go && break; sleep 0.05; done
        exec $client exchange 100" &&
    eventually test -e host.0 -a -e host.1 && chmod a+r contact && mapfile -t contact <contact
}

# Every TCP address on which the hosts of the job listen.
addresses () { ss -Hltnp | grep -E "pid=($(cat host.0)|$(cat host.1))," | awk '{ print $4 }'; }

# learns_nothing COMMAND...: with the variables of rank 1, it cannot read the size of the job.
learns_nothing () {
    local status=0
    timeout 20 "$@" env "${contact[@]}" ./client get job pmix.job.size >loot 2>&1 || status=$?
    cat loot
    test $status = 99 && grep -q "PMIx_Init" loot
}

# The server must close an idle connection at once, and say nothing.
is_hung_up_on () {
    timeout 5 "${stranger[@]}" bash -c 'exec 3<>"/dev/tcp/${0%:*}/${0##*:}" && cat <&3' "$1" >loot &&
    test_must_be_empty loot
}

for library in "${libraries[@]}"; do
    test_expect_success ROOT "a stranger gets nothing from $library: plain, as root of a namespace, or idle" '
        start_job "$library" &&
        learns_nothing "${stranger[@]}" &&
        learns_nothing "${stranger[@]}" unshare -Ur &&
        addresses >listening && test "$(grep -c ^127.0.0.1: listening)" = 2 && test "$(wc -l <listening)" = 2 &&
        is_hung_up_on "$(head -n 1 listening)" && is_hung_up_on "$(tail -n 1 listening)" &&
        date +%s%3N >released && touch go && finished && printed done && within 15000 released &&
        test "$(grep -c "closed a connection to the PMIx server from user 54321" err)" = 2
    '
    test_expect_success "the ranks of the owner work in a user namespace, with $library" '
        succeeds -N2 -o "pmix.library=$library" unshare -Ur "$client" exchange 10 &&
        succeeds -N2 -o "pmix.library=$library" unshare -U --map-user=777 --map-group=777 "$client" exchange 10
    '
done
test_expect_success 'where connections cannot be checked, nobody is served, and the job says why' '
    spy unhookable.so -DSPY_UNHOOKABLE &&
    ! run -N2 -o "pmix.library=$PWD/unhookable.so" "$client" exchange 10 && test_must_be_empty out &&
    grep "refusing to serve, as other users" err
'
test_expect_success 'the hosts listen on no Unix socket, and the directories are private' '
    run -n1 sh -c "! ss -Hlxp | grep LISTEN.*pid=\$PPID, &&
        stat -c %a \"\$PMIX_SERVER_TMPDIR\" \"\$OMPI_MCA_btl_sm_backing_directory\"" &&
    printed 700 700
'

test_done
