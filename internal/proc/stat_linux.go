package proc

import (
	"os"
	"path/filepath"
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

const maxFamily = 1024

// Family returns a process and its descendants, up to about maxFamily of them.
func Family(pid int) []int {
	family := []int{pid}
	for i := 0; i < len(family) && len(family) < maxFamily; i++ {
		lists, _ := filepath.Glob("/proc/" + strconv.Itoa(family[i]) + "/task/*/children") // The pattern is valid.
		for _, list := range lists {
			children, _ := os.ReadFile(list) // A thread that has gone has none.
			for field := range strings.FieldsSeq(string(children)) {
				child, _ := strconv.Atoi(field)
				family = append(family, child)
			}
		}
	}
	return family
}
