//go:build linux

package agent

import (
	"langbox/internal/fds"
	"langbox/internal/spawn"
)

// parked is the process of the next command, if there is one. See [link.Park].
type parked struct {
	tag     string
	process *spawn.Parked
}

func (s *supervisor) park(tag string, cgroups fds.List) {
	defer cgroups.Close()
	s.next.cancel()
	s.next.tag = tag
	s.next.process, _ = spawn.Park(cgroups) // after a failure, the next command starts in the usual way
}

// start is [spawn.Start], in the parked process if that was meant for tag.
func (p *parked) start(tag string, attr *spawn.Attr) (pid int, err error) {
	if process := p.process; process != nil && tag == p.tag {
		p.process = nil
		if pid, ok := process.Start(attr); ok {
			return pid, nil
		}
	}
	return spawn.Start(attr)
}

func (p *parked) cancel() {
	if p.process != nil {
		p.process.Cancel()
	}
	p.process = nil
}
