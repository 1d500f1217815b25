package proc

import (
	"os"
	"strconv"
	"strings"
)

// A Stat is a part of /proc/PID/stat.
type Stat struct {
	Zombie  bool // its first thread has ended
	Parent  int  // 0 if the parent is outside the PID namespace
	Threads int
}

// ReadStat reports false if there is no such process.
func ReadStat(pid int) (stat Stat, ok bool) {
	content, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	// The process chooses its name, which ends at the last parenthesis.
	fields := strings.Fields(string(content[strings.LastIndexByte(string(content), ')')+1:]))
	if len(fields) < 18 {
		return stat, false
	}
	stat.Zombie = fields[0] == "Z"
	stat.Parent, _ = strconv.Atoi(fields[1])
	stat.Threads, _ = strconv.Atoi(fields[17])
	return stat, true
}
