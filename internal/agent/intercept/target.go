//go:build linux

package intercept

import (
	"golang.org/x/sys/unix"

	"langbox/internal/proc"
)

// targetArgs lists the calls with which a process can change any other process of its user.
// The value is the position of the argument that has the id of the thread, or of the process group.
var targetArgs = map[uint32]uint32{
	unix.SYS_PRLIMIT64:          0,
	unix.SYS_SCHED_SETAFFINITY:  0,
	unix.SYS_SCHED_SETATTR:      0,
	unix.SYS_SCHED_SETPARAM:     0,
	unix.SYS_SCHED_SETSCHEDULER: 0,
	unix.SYS_SETPRIORITY:        1,
	unix.SYS_IOPRIO_SET:         1,
}

// checkTarget lets the call run, unless its target is the agent. Later commands would inherit the change.
func (l listener) checkTarget(n *notification, arg uint32) {
	id := int(int32(n.args[arg]))
	onlyReads := n.call == unix.SYS_PRLIMIT64 && n.args[2] == 0
	switch stat, found := proc.ReadStat(id); {
	case found && isAgent(stat) && !onlyReads:
		l.respond(n, unix.EPERM, 0)
	case !found && !isGroup(id):
		l.respond(n, unix.ESRCH, 0) // the agent's next thread could get this id before the call runs
	default:
		l.respond(n, nil, unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE)
	}
}

// isAgent reports whether a thread is not a command's.
// Only the agent, and a pod's link to the daemon, are started from outside.
func isAgent(thread proc.Stat) bool { return thread.Parent == 0 }

func isGroup(id int) bool { return id > 1 && unix.Kill(-id, 0) == nil }
