//go:build linux

package link

import (
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"langbox/internal/expect"
	"langbox/internal/fds"
)

func TestAGreetingMayHoldOnlyTheExpectedDescriptors(t *testing.T) {
	open := func(fd int, err error) int {
		expect.NoError(t, err)
		t.Cleanup(fds.List{fd}.Close)
		return fd
	}
	tcp, udp := open(unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)), open(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0))
	local, dir := open(unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)), open(unix.Open(t.TempDir(), unix.O_RDONLY, 0))
	ends := make(fds.List, 2)
	expect.NoError(t, unix.Pipe(ends))
	defer ends.Close()
	pipe, online, resumed := ends[0], Greeting{Egress: true}, Greeting{Kept: unix.S_IFIFO}

	for name, c := range map[string]struct {
		want         Greeting
		kept, egress fds.List
		refusal      string
	}{
		"the network's sockets":        {want: online, egress: fds.List{tcp, udp}},
		"a process's pipes":            {want: resumed, kept: fds.List{pipe, pipe, pipe}},
		"sockets with the network off": {egress: fds.List{tcp, udp}, refusal: "must have 0"},
		"no sockets":                   {want: online, refusal: "must have 2"},
		"a unix socket for TCP":        {want: online, egress: fds.List{local, udp}, refusal: "wrong type"},
		"a pipe for UDP":               {want: online, egress: fds.List{tcp, pipe}, refusal: "wrong type"},
		"pipes from a new agent":       {kept: fds.List{pipe, pipe}, refusal: "no daemon gave"},
		"too many pipes":               {want: resumed, kept: fds.List{pipe, pipe, pipe, pipe}, refusal: "no daemon gave"},
		"a directory for a pipe":       {want: resumed, kept: fds.List{pipe, dir}, refusal: "wrong type"},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "agent.sock")
			listener, err := Listen(path)
			expect.NoError(t, err)
			defer listener.Close()
			greeted := make(chan struct{})
			defer func() { <-greeted }()
			go func() {
				defer close(greeted)
				if socket, err := listener.AcceptUnix(); err == nil {
					defer socket.Close()
					agent := NewConn(socket, MaxFromDaemon)
					if c.kept != nil {
						_ = agent.Send(&Message{ID: 1, Kept: &Kept{}, Files: c.kept})
					}
					_ = agent.Send(&Message{Hello: &Hello{Version: Version}, Files: c.egress})
				}
			}()
			client, err := Dial(t.Context(), path, c.want)
			if c.refusal != "" {
				expect.Mentions(t, err, c.refusal)
				return
			}
			expect.NoError(t, err)
			client.Close()
			client.closeFiles()
		})
	}
}
