package boxtest

var agentCases = []testCase{
	{"the agent's limits and scheduling cannot be changed", unprivileged, func(f *fixture) {
		const inherited = "cat /proc/self/limits; nice; ionice; chrt -p 0 | cut -d: -f2"
		f.expect("("+inherited+") >/tmp/before", "")
		f.expect(python(`import ctypes, os, platform, resource, struct
libc = ctypes.CDLL(None, use_errno=True)
ioprio_set, sched_setattr = {'x86_64': (251, 314), 'aarch64': (30, 274)}[platform.machine()]
def call(*args):
    if libc.syscall(*args): raise OSError(ctypes.get_errno(), '')
changes = [
    lambda id: resource.prlimit(id, resource.RLIMIT_FSIZE, (4096, 4096)),
    lambda id: os.setpriority(os.PRIO_PROCESS, id, 19),
    lambda id: os.sched_setaffinity(id, {min(os.sched_getaffinity(0))}),
    lambda id: os.sched_setscheduler(id, os.SCHED_BATCH, os.sched_param(0)),
    lambda id: os.sched_setparam(id, os.sched_param(0)),
    lambda id: call(sched_setattr, id, struct.pack('IIQiI3Q', 48, os.SCHED_IDLE, 0, 19, 0, 0, 0, 0), 0),
    lambda id: call(ioprio_set, 1, id, 3 << 13),
]
def refused(change, *args):
    try: change(*args)
    except PermissionError: return
    print('allowed', change, args)
for change in changes:
    change(0), change(os.getpid())
    for thread in os.listdir('/proc/1/task'):
        refused(change, int(thread))
refused(os.setpriority, os.PRIO_PGRP, 1, 19), refused(os.setpriority, os.PRIO_USER, 0, 19)
refused(call, ioprio_set, 2, 1, 3 << 13), refused(call, ioprio_set, 3, os.getuid(), 3 << 13)
resource.prlimit(1, resource.RLIMIT_NOFILE)`), "")
		f.refuse("echo 1000 >/proc/1/oom_score_adj")
		f.expect("("+inherited+") | diff /tmp/before -", "")
		f.expect("sleep 60 & renice -n 5 -p $! >/dev/null && cut -d' ' -f19 /proc/$!/stat; kill $!", "5")
	}},
	{"a denied call fails as it does for an unprivileged process", confined, func(f *fixture) {
		f.expect(python(`import os, socket, time
os.chdir('/tmp'); fd = os.open('f', os.O_CREAT); uid, gid = os.getuid(), os.getgid()
os.chown('f', uid, -1); os.fchown(fd, -1, gid); os.setresuid(-1, uid, -1); os.setgid(gid)
for call in '''os.chown('f', 7, -1); os.lchown('f', -1, 7); os.fchown(fd, uid, 7); os.setuid(7); os.setgid(7)
os.chown('f', 7, 7, dir_fd=os.open('.', 0)); os.seteuid(7); os.setegid(7); os.setreuid(-1, 7); os.setregid(7, -1)
os.setresuid(-1, -1, 7); os.setgroups([7]); time.clock_settime(0, time.time()); socket.socket(socket.AF_PACKET)
os.open('g', os.O_CREAT, 0o4755)'''.replace('\n', '; ').split('; '):
    try: eval(call); print(call)
    except PermissionError: pass
    except OSError as error: print(call, error)`), "")
	}},
	{"chmod does not reach the agent through /proc", confined, func(f *fixture) {
		f.expect(python(`import os
os.chdir('/tmp'); os.mkdir('d', 0o700); os.symlink('/proc/self', 'self')
agents = ['/proc/1', '/proc//1/.', '/proc/self/../1'] + ['/proc/1/task/' + id for id in os.listdir('/proc/1/task')]
names = [f'{agent}/{entry}' for agent in agents for entry in ('root/tmp/d', 'cwd/tmp/d', 'net/snmp', 'status')]
names += [f'{agent}/fd/{fd}{end}' for agent in agents for fd in range(32) for end in ('', '/', '/.')]
for name, at in [(name, None) for name in names] + [('root/tmp/d', os.open('/proc/1', os.O_PATH))]:
    try: os.chmod(name, 0o2777, dir_fd=at); print(name)
    except OSError: pass
fd = os.open('d', os.O_PATH)
for mode, name in enumerate(['/proc/self/cwd/d', 'self/cwd/d/', f'/proc/./thread-self//fd/{fd}/.', f'/dev/fd/{fd}']):
    os.chmod(name, 0o2700 + mode)
    print('%o' % os.stat('d').st_mode, end=' ')`), "42700 42701 42702 42703")
	}},
}
