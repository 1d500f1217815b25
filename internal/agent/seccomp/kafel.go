//go:build linux

package seccomp

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Kafel returns the filter in nsjail's policy language.
// It gives calls by number, because an older nsjail refuses unknown names.
func (p *Policy) Kafel() string {
	var text strings.Builder
	for _, number := range slices.Sorted(maps.Keys(p.rules)) {
		for _, r := range p.rules[number] {
			var tests []string
			for _, t := range r.tests {
				tests = append(tests, fmt.Sprintf("(a%d & %#x) == %#x", t.index, t.mask, t.want))
			}
			condition := ""
			if len(tests) > 0 {
				condition = "(a0, a1, a2, a3, a4, a5) { " + strings.Join(tests, " && ") + " }"
			}
			fmt.Fprintf(&text, "%s { SYSCALL[%d]%s }\n", r.kafel(), number, condition)
		}
	}
	return text.String() + "DEFAULT " + p.fallback.kafel() + "\n"
}

func (v verdict) kafel() string {
	if v == unix.SECCOMP_RET_ALLOW {
		return "ALLOW"
	}
	return fmt.Sprintf("ERRNO(%d)", v&unix.SECCOMP_RET_DATA)
}
