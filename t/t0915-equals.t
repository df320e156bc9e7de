#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='A child behaves the same on the cores of its parent and as a job of its own'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

launch=("$client" launch 1)

# It prints its rank and its node's number. Under Flux, that is its broker's rank.
cat >where <<'END'
#!/bin/sh
node=${FLUX_URI:+$(flux getattr rank)}
echo "$PMIX_RANK@${node:-${PMIX_HOSTNAME##*-}}"
END
cat >cpus <<'END'
#!/bin/sh
awk '/Cpus_allowed_list/ { print $2 }' /proc/self/status
END
cat >latin1 <<'END'
#!/bin/sh
printf 'caf\351 \377\376\n'
END
# It connects, and prints the kB of memory that a process holds.
cat >weigh <<END
#!/bin/sh
"$client" barrier >/dev/null && awk '/RssAnon/ { print \$2 }' "/proc/\$1/status"
END
chmod +x where cpus latin1 weigh

for mode in inside job; do
    # A job of its own needs cores that the parent does not hold.
    if [ $mode = job ]; then
        parent=(-N4 -n4 -o pmix.spawn=job) lone=(-n1 -o pmix.spawn=job)
    else
        parent=(-N4 -o pmix.spawn=inside) lone=(-N1 -o pmix.spawn=inside)
    fi
    test_expect_success "each program of a spawn goes where its own hints say ($mode)" '
        run -N4 -n4 printenv PMIX_HOSTNAME && name=$(sed -n "1s/-[0-9]*$//p" out) &&
        printf "# two\r\n\r\n%s slots=1\r\n%s\r\n" "$name-3" "${name^^}-0" >"host file" &&
        run "${parent[@]}" "${launch[@]}" pmix.host="$name-2" 1 ./where : "pmix.hostfile=host file" pmix.mapby=node 2 ./where &&
        printed 0@2 1@3 2@0 "ended 0" &&
        run "${parent[@]}" "${launch[@]}" pmix.addhost="$name-1" 1 ./where && printed 0@1 "ended 0" &&
        run "${parent[@]}" "${launch[@]}" pmix.mapby=ppr:1:node 4 ./where && printed 0@0 1@1 2@2 3@3 "ended 0"
    '
    test_expect_success "a child is bound as its hints say ($mode)" '
        run "${parent[@]}" "${launch[@]}" pmix.bindto=hwthread 1 ./cpus && grep -xE "[0-9]+" out
    '
    test_expect_success "a hint that cannot be met is an error that names it ($mode)" '
        for hint in pmix.hostfile=/no/such/file pmix.host=no-such-host pmix.addhost=no-such-host \
            pmix.mapby=sideways pmix.bindto=rack "pmix.host=n[1-1000000]"; do
            run "${parent[@]}" "${launch[@]}" "$hint" 1 true && printed refused && grep -F "${hint#*=}" err || return 1
        done &&
        run "${parent[@]}" "${launch[@]}" pmix.mapby=ppr:1:node 5 true && said "5 ranks, 1 to a node, cannot fit"
    '
    test_expect_success "a parent finds its child from every node, and hears how it ended ($mode)" '
        rm -f located && run "${parent[@]}" "$client" locate pmix.mapby=node 3 timeout 30 sh -c "until test -e located; do sleep 0.1; done" &&
        printed "3: 1 1 1"{,,,} &&
        run "${parent[@]}" "${launch[@]}" 1 sh -c "sleep 0.2; exit 3" && printed "ended 3" && said "sh, spawned by rank 0 as job .*, failed"
    '
    test_expect_success "arguments arrive as they were given ($mode)" '
        echo "{{id}}" >text && run "${parent[@]}" sh -c "exec ${launch[*]} 1 echo \"[\$(cat text)]\"" &&
        printed "[{{id}}]" "ended 0"
    '
    test_expect_success "output that is not UTF-8 arrives as it was written ($mode)" '
        run "${lone[@]}" "${launch[@]}" 1 ./latin1 && ./latin1 >expected && grep -av ended out | cmp - expected
    '
    test_expect_success "a query that names no job is about that of the asker ($mode)" '
        rm -f size-asked && run "${lone[@]}" "$client" child_size && printed 2 2
    '
    test_expect_success "the peers on a node are those of the whole family ($mode)" '
        rm -f ./*-resolved && run "${parent[@]}" "$client" resolve &&
        printed "parent: "{"own 1","child 2","all 3"} "child: "{"own 2","all 3"}
    '
    test_expect_success "a connect that has timed out is no connection ($mode)" '
        rm -f timed-out && run "${lone[@]}" "$client" never_connected && printed done && said "failed: .*(code|status) 5"
    '
    test_expect_success "the end of a child reaches all ranks of its family ($mode)" '
        rm -f sibling-* heard.* && run "${parent[@]}" "$client" overhear && printed "parent "{0..3}" heard" "sibling 0 heard" done
    '
    test_expect_success "job control reaches a child ($mode)" '
        rm -f awaiting-signal signalled && succeeds "${lone[@]}" "$client" signal_child
    '
    test_expect_success "co-location is refused by name ($mode)" '
        run "${lone[@]}" "$client" colocate && printed refused && said pmix.colproc
    '
    # Built without flux-security, libflux-core leaks a copy of each jobspec that it submits.
    if [ $mode = job ] && under_flux; then leak=$(($(env | wc -c) / 500 + 2)); else leak=0; fi
    test_expect_success "a child that has ended leaves under 10 kB in the shell ($mode)" '
        limit=200 run "${lone[@]}" sh -c "exec $client launch 70 1 ./weigh \$PPID" &&
        grep -v ended out | awk "NR == 20 { first = \$1 } END { print \$1 - first; exit !(NR == 70 && \$1 - first < 50 * (10 + $leak)) }"
    '
done

test_done
