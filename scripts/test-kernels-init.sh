#!/root/busybox sh
# The first process of the guest that test-kernels.sh boots.
# shellcheck shell=sh
set -e
busybox=/root/busybox
[ $$ = 1 ] || exit 1

while read -r module; do $busybox insmod "/$module"; done </early

# The tests make mounts private, which the initial root does not allow.
$busybox mkdir /new
$busybox mount -t tmpfs -o mode=755 root /new
$busybox mv /root/etc /root/job /root/command /new
$busybox cp $busybox /new
cd /new
$busybox mkdir -p dev etc/modprobe.d kernel out proc run sys tmp usr var/lib var/log
for folder in bin sbin lib lib64; do $busybox ln -s usr/$folder $folder; done
$busybox ln -s ../run var/run
$busybox mount -t devtmpfs dev dev
$busybox mount -t proc proc proc
$busybox mount -t sysfs sys sys
shared=trans=virtio,version=9p2000.L,msize=512000
$busybox mount -t 9p -o $shared,ro,cache=loose usr usr
$busybox mount -t 9p -o $shared,ro,cache=loose kernel kernel
$busybox mount -t 9p -o $shared out out

# The kernel loads modules on demand, as on any host, but from its own folder.
printf '#!/busybox sh\nexec /sbin/modprobe --dirname /kernel "$@"\n' >modprobe
$busybox chmod +x modprobe
echo /modprobe >proc/sys/kernel/modprobe

export PATH=/usr/sbin:/usr/bin GANGWAY_TEST_PREBUILT=1 GANGWAY_TEST_GUEST=1
# shellcheck disable=SC2016 # the guest's shell expands it
exec $busybox switch_root /new /bin/sh -c '
	stty -onlcr
	echo "Linux $(uname -r): $(cat /command)"
	cd /job && sh -e /command </dev/null
	echo $? >/out/status
	/busybox reboot -f'
