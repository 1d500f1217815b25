//go:build linux

package link

import (
	"encoding/binary"
	"io"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/expect"
)

// An agent sends each line as a message, then raw bytes, and hangs up. The daemon must let go of all that waits on it.
func FuzzAgent(f *testing.F) {
	const hello = `{"hello":{"version":1}}` + "\n"
	f.Add(hello+`{"id":1,"started":{}}`+"\n"+`{"id":1,"exited":{"code":3}}`, []byte{0, 0})
	f.Add(`{"id":1,"kept":{"tag":"a","exited":{}}}`+"\n"+`{"id":1,"kept":{}}`+"\n"+hello+`{"id":1,"started":{"error":"e","bad_dir":true}}`, []byte{})
	f.Add(`{"id":2,"kept":{}}`+"\n"+hello, []byte{0xff, 0xff, 0xff, 0xff})
	path := f.TempDir() + "/agent.sock"
	listener, err := Listen(path)
	expect.NoError(f, err)
	defer listener.Close()
	f.Fuzz(func(t *testing.T, messages string, raw []byte) {
		var stream []byte
		for message := range strings.Lines(messages) {
			stream = append(binary.BigEndian.AppendUint32(stream, uint32(len(message))), message...)
		}
		go func() {
			if socket, err := listener.AcceptUnix(); err == nil {
				defer socket.Close()
				_, _ = socket.Write(append(stream, raw...))
				_ = socket.CloseWrite()
				_, _ = io.Copy(io.Discard, socket)
			}
		}()
		client, err := Dial(t.Context(), path, Greeting{Kept: unix.S_IFIFO})
		if err != nil {
			return
		}
		defer client.Close()
		var children []*Child
		for _, inherited := range client.Inherited {
			children = append(children, inherited.Child)
		}
		if child, err := client.Spawn(t.Context(), &Spawn{}, nil); err == nil && child.Started(t.Context()) == nil {
			children = append(children, child)
		}
		expect.Eventually(t, "the link is lost", client.Lost)
		for _, child := range children {
			select {
			case <-child.Done():
			case <-time.After(5 * time.Second):
				t.Fatalf("the process %d is waited for without end", child.id)
			}
		}
	})
}
