#!/bin/bash
# Runs a command in a Flux instance of six hosts whose brokers talk over TCP. It needs root.
#
#   t/hosts.sh COMMAND...
#
# Each host has its own name, network and /dev/shm. Host N is the network namespace hostN, and its
# eth0 is wired to portN of the bridge in the namespace `switch`. Nothing has a route out. The brokers'
# tree is 0 -> 1 -> 3 -> 4, 0 -> 2 and 0 -> 5. Flux gives a link up when that has been silent for 20 s.
set -euo pipefail

# As the first process of its own namespaces, this takes all processes and networks along when it ends.
[ $$ = 1 ] || exec unshare --pid --fork --kill-child --mount-proc --net bash "$0" "$@"
mount -t tmpfs tmpfs /run
config=/run/instance
mkdir $config
flux keygen $config/curve.cert
printf '%s: files\n' passwd group hosts >$config/nsswitch.conf
echo '127.0.0.1 localhost' >$config/hosts
cat >$config/flux.toml <<END
tbon.topo = "custom"
resource = { noverify = true, config = [ { hosts = "host[0-5]", cores = "0-1" } ] }
bootstrap.curve_cert = "$config/curve.cert"
END

ip netns add switch
ip -netns switch link add bridge up type bridge
parents=("" host0 host0 host1 host3 host0)
for number in "${!parents[@]}"; do
    host=host$number address=198.51.100.1$number
    ip netns add "$host"
    ip -netns switch link add "port$number" up master bridge type veth peer eth0 netns "$host"
    printf '%s\n' "address add $address/24 dev eth0" 'link set '{eth0,lo}' up' | ip -netns "$host" -batch -
    echo "$address $host" >>$config/hosts
    printf '%s\n' '[[bootstrap.hosts]]' "host = '$host'" {bind,connect}" = 'tcp://$address:9000'" \
        ${parents[number]:+"parent = '${parents[number]}'"} >>$config/flux.toml
done
mount --bind $config/hosts /etc/hosts
mount --bind $config/nsswitch.conf /etc/nsswitch.conf
export OMPI_MCA_btl_tcp_if_include=eth0

# broker HOST [COMMAND...]
broker () {
    # shellcheck disable=SC2016
    nsenter --net="/run/netns/$1" unshare --uts --mount \
        sh -c 'hostname "$0" && mount -t tmpfs tmpfs /dev/shm && exec "$@"' "$1" \
        flux broker --config-path=$config/flux.toml -Slog-stderr-level=2 "${@:2}"
}

for host in host{1..5}; do
    broker "$host" </dev/null &
done
broker host0 "$@"
