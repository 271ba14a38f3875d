#!/bin/sh
# gangway's main job, on a throwaway host whose firewall drops forwarded
# traffic. Run it with `make demo`, which builds what it uses.
set -eu

PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin
cd "$(dirname "$0")/.."

# As the first process of a PID namespace, the script takes its servers with it
# when it ends. Anywhere else it changes nothing.
if [ $$ -ne 1 ] || [ "${1:-}" != --inside ]; then
	exec scripts/as-root.sh unshare --net --mount --pid --fork --kill-child --mount-proc scripts/demo.sh --inside
fi
trap 'exit 130' INT TERM
mount -n -t sysfs sysfs /sys
mount -n -t tmpfs tmpfs /run
mount -n -t tmpfs tmpfs /var/lib
[ ! -S /dev/log ] || mount --bind /dev/null /dev/log

host=192.0.2.10
laptop=192.0.2.20
container=/run/netns/web
export CNI_PATH="$PWD/bin" NETCONFPATH=/run/net.d
export CAP_ARGS='{"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]}'

step() { printf '\n== %s\n' "$*"; }

die() {
	echo "demo failed: $*" >&2
	exit 1
}

cnitool() {
	echo "\$ cnitool $*"
	.tools/reference/cnitool "$@"
}

# serve NAMESPACE PORT
serve() {
	ip netns exec "$1" socat "TCP4-LISTEN:$2,fork,reuseaddr" "SYSTEM:echo $1 sees a client at \$SOCAT_PEERADDR" &
	ip netns exec "$1" socat -u "TCP4:127.0.0.1:$2,retry=100,interval=0.1" /dev/null
}

# ask ADDRESS:PORT [COMMAND PREFIX]...
ask() {
	target=$1
	shift
	"$@" socat -u "TCP4:$target,connect-timeout=2" STDOUT 2>/dev/null | grep .
}

step "A host ($host) with FORWARD at DROP, and a laptop ($laptop) on its LAN"
ip netns add laptop
ip link add eth0 type veth peer name eth0 netns laptop
ip addr add $host/24 dev eth0
ip -n laptop addr add $laptop/24 dev eth0
for link in lo eth0; do
	ip link set $link up
	ip -n laptop link set $link up
done
ip route add default via $laptop
iptables -P FORWARD DROP
iptables -S FORWARD
serve laptop 443

step "Attach a container with conflist-examples/nomad.conflist, publishing its port 80 as 8080"
mkdir $NETCONFPATH
cp conflist-examples/nomad.conflist $NETCONFPATH
ip netns add web
cnitool add mynet $container
echo
serve web 80

step "Egress: the container calls the laptop, which has no route back to it"
ask $laptop:443 ip netns exec web || die "the container does not reach the laptop"

step "Published port: the laptop calls $host:8080"
ask $host:8080 ip netns exec laptop || die "the laptop does not reach the published port"

step "Published port: the host calls 127.0.0.1:8080"
ask 127.0.0.1:8080 || die "the host does not reach the published port"

step "Check the container, then detach it"
cnitool check mynet $container
cnitool del mynet $container
! ask $host:8080 ip netns exec laptop || die "the port still answers"
echo "$host:8080 no longer answers"

step "Done. The host, the laptop and the container were namespaces, and end here."
