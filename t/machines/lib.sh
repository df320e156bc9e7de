# shellcheck shell=bash
# Sourced first by the scripts that run on the cluster of t/machines/site. Jobs are those of the user `guest`.

# shellcheck source=t/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=t/hangs.sh
. "$top/t/hangs.sh"

for user in guest other flux; do
    declare -a "as_$user=(setpriv --reuid=$user --regid=$user --clear-groups env HOME=/home/$user USER=$user)"
done
# shellcheck disable=SC2154
launcher=("${as_guest[@]}" flux run -t "${limit}s")
# Start-up alone takes seconds here.
eager=(-o pmix.stall-warning=10s)

chmod 777 .
export TMPDIR=/tmp OMPI_MCA_btl_tcp_if_include=eth0 PRTE_MCA_plm_ssh_agent=/bin/false

running_job () { flux jobs -A -no "{id}" -f running; }

# start_halo ARG...: a job whose last rank waits for a message that never comes. $id is its id.
start_halo () {
    flux cancel --user=all --quiet 2>/dev/null && flux queue idle --quiet && rm -f ready.* &&
    in_background "$@" halo && eventually test -e ready.0 -a -e ready.1 && id=$(running_job)
}

cancel_job () { "${as_guest[@]}" flux cancel "$id" && ! finished && flux job wait-event -t "$limit" "$id" clean; }
