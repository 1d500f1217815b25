//go:build linux

package agent

import (
	"os"
	"slices"
	"strings"
	"sync"

	"langbox/internal/fds"
)

var openNetCounters = sync.OnceValues(func() (*os.File, error) { return os.Open("/proc/net/snmp") })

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
