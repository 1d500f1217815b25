//go:build linux

package agent

import (
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"langbox/internal/fds"
)

var openNetCounters = sync.OnceValues(func() (int, error) {
	return unix.Open("/proc/net/snmp", unix.O_RDONLY|unix.O_CLOEXEC, 0)
})

// noRoutes returns how often a process of this network namespace has tried to reach an address with no route.
// It returns "" if the kernel does not say.
func noRoutes() string {
	file, err := openNetCounters()
	if err != nil {
		return ""
	}
	names, rest, _ := strings.Cut(fds.ReadOnce(file), "\n")
	line, _, _ := strings.Cut(rest, "\n")
	values := strings.Fields(line)
	if i := slices.Index(strings.Fields(names), "OutNoRoutes"); 0 <= i && i < len(values) {
		return values[i]
	}
	return ""
}
