//go:build linux

package intercept

import (
	"math"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

// These calls exist only on amd64.
const sysChown, sysLchown = 92, 94

// otherIDs returns rules that refuse every id but the agent's own, if its user namespace has no other.
// The kernel would answer EINVAL there, where an unprivileged process outside gets EPERM.
func otherIDs() (program []unix.SockFilter) {
	mapping, _ := os.ReadFile("/proc/self/uid_map") // without the file, there are no user namespaces
	if fields := strings.Fields(string(mapping)); len(fields) != 3 || fields[2] != "1" {
		return nil
	}

	uid, gid := uint32(os.Getuid()), uint32(os.Getgid())
	rule := func(call, firstArg uint32, ids ...uint32) {
		const testLength, unchanged = 4, math.MaxUint32
		program = append(program,
			unix.SockFilter{Code: loadWord, K: numberOffset},
			unix.SockFilter{Code: equals, K: call, Jf: uint8(testLength * len(ids))},
		)
		for i, id := range ids {
			program = append(program,
				unix.SockFilter{Code: loadWord, K: argsOffset + 8*(firstArg+uint32(i))},
				unix.SockFilter{Code: equals, K: id, Jt: 2},
				unix.SockFilter{Code: equals, K: unchanged, Jt: 1},
				unix.SockFilter{Code: unix.BPF_RET, K: refuse(unix.EPERM)},
			)
		}
	}
	rule(unix.SYS_SETUID, 0, uid)
	rule(unix.SYS_SETGID, 0, gid)
	rule(unix.SYS_SETREUID, 0, uid, uid)
	rule(unix.SYS_SETREGID, 0, gid, gid)
	rule(unix.SYS_SETRESUID, 0, uid, uid, uid)
	rule(unix.SYS_SETRESGID, 0, gid, gid, gid)
	rule(unix.SYS_FCHOWN, 1, uid, gid)
	rule(unix.SYS_FCHOWNAT, 2, uid, gid)
	if runtime.GOARCH == "amd64" {
		rule(sysChown, 1, uid, gid)
		rule(sysLchown, 1, uid, gid)
	}
	return program
}
