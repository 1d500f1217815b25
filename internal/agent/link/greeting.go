//go:build linux

package link

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"langbox/internal/fds"
)

// maxKeptFiles is the number of descriptors that an agent keeps for one process: stdout, stderr and stdin.
const maxKeptFiles = 3

// A Greeting says which descriptors an agent must or may send when a connection opens.
// The daemon decides that from its own shape, because the agent runs beside hostile code.
type Greeting struct {
	Egress bool   // the agent must send a TCP socket and a UDP socket
	Kept   uint32 // the file type of what an earlier daemon left, such as S_IFIFO; 0 for a new agent
}

func (g Greeting) checkKept(files fds.List) error {
	if g.Kept == 0 || len(files) > maxKeptFiles {
		return errors.New("the agent sent descriptors that no daemon gave it")
	}
	for _, fd := range files {
		var stat unix.Stat_t
		if err := unix.Fstat(fd, &stat); err != nil {
			return err
		}
		if stat.Mode&unix.S_IFMT != g.Kept {
			return errors.New("the agent sent a descriptor of the wrong type")
		}
	}
	return nil
}

func (g Greeting) checkEgress(files fds.List) error {
	var protocols []int
	if g.Egress {
		protocols = []int{unix.IPPROTO_TCP, unix.IPPROTO_UDP}
	}
	if len(files) != len(protocols) {
		return fmt.Errorf("the agent sent %d network sockets, but this sandbox must have %d", len(files), len(protocols))
	}
	for i, fd := range files {
		protocol, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL)
		if err != nil || protocol != protocols[i] {
			return errors.New("the agent sent a network socket of the wrong type")
		}
	}
	return nil
}
