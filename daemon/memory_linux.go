package daemon

import (
	"fmt"
	"os"
	"regexp"

	"golang.org/x/sys/unix"
)

// unmapStartupPages unmaps the program's read-only pages, which takes an idle daemon from 30 MB to 22 MB. Most were
// needed only to start, such as the embedded agent. Those still in use come back from the page cache.
func unmapStartupPages() {
	program, _ := os.Executable()
	table, _ := os.ReadFile("/proc/self/smaps") // Without it, the pages stay mapped.
	heading := `^(\w+-\w+) r-[^\n]* ` + regexp.QuoteMeta(program) + `$`
	mapping := regexp.MustCompile(`(?ms)` + heading + `.*?^Anonymous: +(\d+) .*?^Swap: +(\d+) `)
	for _, match := range mapping.FindAllStringSubmatch(string(table), -1) {
		var start, end uintptr
		// A mapping that a loader or a debugger has changed would lose the change.
		if _, err := fmt.Sscanf(match[1], "%x-%x", &start, &end); err == nil && match[2] == "0" && match[3] == "0" {
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, start, end-start, unix.MADV_DONTNEED)
		}
	}
}
