package main

import (
	"fmt"
	"os"
	"regexp"

	"golang.org/x/sys/unix"

	"langbox/internal/agent/spawn"
)

func relaxTimers() { spawn.RelaxTimers() }

// unmapStartupPages unmaps the program's read-only pages. Most were needed only to start, such as the embedded agent,
// and the kernel reclaims unmapped pages first. Those still in use come back from the page cache.
func unmapStartupPages() {
	program, _ := os.Executable()
	table, _ := os.ReadFile("/proc/self/smaps") // without it, the pages stay mapped
	mapping := regexp.MustCompile(`(?ms)^(\w+-\w+) r-[^\n]* ` + regexp.QuoteMeta(program) + `$.*?^Anonymous: +(\d+) .*?^Swap: +(\d+) `)
	for _, match := range mapping.FindAllStringSubmatch(string(table), -1) {
		var start, end uintptr
		// A mapping that a loader or a debugger has changed would lose the change.
		if _, err := fmt.Sscanf(match[1], "%x-%x", &start, &end); err == nil && match[2] == "0" && match[3] == "0" {
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, start, end-start, unix.MADV_DONTNEED)
		}
	}
}
