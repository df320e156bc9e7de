#!/bin/bash
# Runs a command, as root, beside a Flux instance of three brokers that belongs to the user `owner`. The
# user `guest` may run jobs there, through flux-imp and MUNGE. It needs a Flux with flux-security.
#
#   t/multi-user.sh COMMAND...
#
# The users, the key and the configuration exist only in its own namespaces. The command gets FLUX_URI, and
# a copy of $TEST_STAGE that the guest may read. The brokers get the variables in $BROKER_VARIABLES too.
set -euo pipefail

# As the first process of its own namespaces, this takes all processes along when it ends.
[ $$ = 1 ] || exec unshare --pid --fork --kill-child --mount-proc bash "$0" "$@"
mount -t tmpfs -o mode=755 tmpfs /run
prefix=$(dirname "$(realpath "$(command -v flux)")")/..
etc=$prefix/etc/flux
[ ! "$prefix" -ef /usr ] || etc=/etc/flux
mkdir -p /run/{munge,instance,settings}
printf '%s\n' owner:x:54301:54301::/run/instance:/bin/sh guest:x:54302:54302::/:/bin/sh | cat /etc/passwd - >/run/passwd
mount --bind /run/passwd /etc/passwd

mungekey --create --keyfile=/run/munge/key
munged --force --key-file=/run/munge/key --log-file=/run/munge/log --seed-file=/run/munge/seed
install -m 4755 "$prefix/libexec/flux/flux-imp" /run/flux-imp
cp -a "$etc" /run/etc && rm -rf /run/etc/{imp,security} && mkdir -p /run/etc/{imp,security}/conf.d
mount --bind /run/etc "$etc"
echo "exec = { allowed-users = [ 'owner' ], allowed-shells = [ '$(flux config builtin shell_path)' ] }" >"$etc/imp/conf.d/imp.toml"
echo "sign = { max-ttl = 3600, default-type = 'munge', allowed-types = [ 'munge' ] }" >"$etc/security/conf.d/sign.toml"

cp -a "$TEST_STAGE" /run/stage
sed -i "s|$TEST_STAGE|/run/stage|" /run/stage/etc/flux/shell/lua.d/pmix.lua
export TMPDIR=/tmp PATH=/run/stage/bin:$PATH FLUX_SHELL_RC_PATH=/run/stage/etc/flux/shell/lua.d FLUX_URI=local:///run/instance/local-0
printf '%s\n' 'access = { allow-guest-user = true, allow-root-owner = true }' 'exec.imp = "/run/flux-imp"' >/run/settings/flux.toml
chown owner /run/instance
read -ra variables <<<"${BROKER_VARIABLES:-}"
mkfifo -m 666 /run/started
(cd / && exec setpriv --reuid=owner --regid=54301 --clear-groups env -u FLUX_URI "${variables[@]}" \
    flux start --test-size=3 --test-rundir=/run/instance --config-path=/run/settings -Slog-stderr-level=2 \
    sh -c 'echo >/run/started && exec sleep 900' </dev/null) &
timeout 100 cat /run/started
"$@"
