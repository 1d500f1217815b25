//go:build linux

// Package stream reaches a sandbox's agent over one byte stream, for sandboxes that descriptors cannot be sent to.
//
//	daemon: [Client] ── yamux ──▶ in the sandbox: [Serve] ── link ──▶ agent
//
// The server is a second process in the sandbox, and lasts for one connection. It holds the pipes that a local
// daemon would hold, so the agent starts, keeps and hands over processes as it does everywhere else.
//
// Each call has its own stream and flow control: a request, perhaps bytes, a reply, and perhaps more bytes.
package stream

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/libp2p/go-yamux/v5"

	"langbox/internal/agent/link"
)

// version rises with any change that an older peer would misread. Unknown fields are ignored.
const version = 1

// The agent's first argument.
const (
	Mode     = "stream"    // runs [Serve]
	ForkMode = "fork-test" // runs [TryFork]
)

// Bounds on a peer. The daemon trusts nothing that the server says.
const (
	maxRequest = 64 << 20 // a script, or the names of all files
	maxReply   = 256 << 10
	maxWindow  = 1 << 20 // unread bytes of one stream

	pingEvery    = 10 * time.Second
	replyTimeout = 30 * time.Second
)

// A request has exactly one field set, apart from Process.
type request struct {
	Process uint64 `json:"process,omitempty"` // the mark of the process that the request is about

	Hello  *hello       `json:"hello,omitempty"`
	Detach *link.Detach `json:"detach,omitempty"`
	Dial   *dial        `json:"dial,omitempty"`
	Fork   bool         `json:"fork,omitempty"`

	Start   *start `json:"start,omitempty"` // a second reply follows when the process exits
	Adopt   bool   `json:"adopt,omitempty"` // like Start, for a process of an earlier connection
	Pipe    *int   `json:"pipe,omitempty"`  // the bytes of that descriptor follow, with no reply
	Stop    *stop  `json:"stop,omitempty"`
	Suspend bool   `json:"suspend,omitempty"`
	Release bool   `json:"release,omitempty"`

	List  *Listing `json:"list,omitempty"`
	Apply *apply   `json:"apply,omitempty"`
	Fetch *fetch   `json:"fetch,omitempty"`
}

type hello struct {
	Linger time.Duration `json:"linger"`         // how long the sandbox waits for the next connection
	Keep   []uint64      `json:"keep,omitempty"` // the other processes of earlier connections are stopped
}

type dial struct {
	Address netip.AddrPort `json:"address"`
	Timeout time.Duration  `json:"timeout"`
}

type start struct {
	link.Spawn        // its Args are those of the script
	Script     []byte `json:"script"`
	Stdin      bool   `json:"stdin,omitempty"`
	PIDs       int    `json:"pids,omitempty"` // for all commands together
}

type stop struct {
	Grace time.Duration `json:"grace"`
}

// A Listing asks for the entries of some directories.
type Listing struct {
	Roots    []string `json:"roots"`
	MaxDepth int      `json:"max_depth"`
	MaxLines int      `json:"max_lines"`
	Known    *string  `json:"known,omitempty"` // if set, a digest comes first; the entries follow if it differs
}

type apply struct {
	Gone   [][]byte `json:"gone"`
	Suffix string   `json:"suffix"` // for what is in the way, and has changed since the last listing
	Then   Listing  `json:"then"`
}

type fetch struct {
	Names [][]byte `json:"names"`
}

type reply struct {
	Error  string `json:"error,omitempty"`
	BadDir bool   `json:"bad_dir,omitempty"`
	Full   bool   `json:"full,omitempty"` // the limit on PIDs leaves no room

	Greeting  *Greeting    `json:"greeting,omitempty"`
	Exited    *link.Exited `json:"exited,omitempty"`
	OOMKilled bool         `json:"oom_killed,omitempty"`
	Yes       bool         `json:"yes,omitempty"` // answers Dial and Fork
}

// A Greeting describes a sandbox from the inside. It can be believed only until the sandbox has run its first command.
type Greeting struct {
	Version int      `json:"version"`
	Env     []string `json:"env"`
	Memory  int64    `json:"memory,omitempty"` // the limit of its cgroup in bytes, if it can see one
	CPUs    float64  `json:"cpus,omitempty"`

	Resolvers []netip.Addr `json:"resolvers,omitempty"`
}

func send(w io.Writer, message any) error {
	body, err := json.Marshal(message)
	if err == nil {
		_, err = w.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), body...))
	}
	return err
}

func receive(r io.Reader, limit uint32, message any) error {
	var size uint32
	if err := binary.Read(r, binary.BigEndian, &size); err != nil {
		return err
	}
	if size > limit {
		return fmt.Errorf("a message of %d bytes exceeds the limit of %d", size, limit)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return err
	}
	return json.Unmarshal(body, message)
}

// settings lets the peer have that many streams open.
func settings(incoming uint32) *yamux.Config {
	config := yamux.DefaultConfig()
	config.MaxIncomingStreams, config.MaxStreamWindowSize, config.LogOutput = incoming, maxWindow, io.Discard
	config.KeepAliveInterval, config.ConnectionWriteTimeout = pingEvery, replyTimeout
	return config
}

// A conn is a byte stream as yamux takes it. It needs no deadlines, because yamux closes it if a ping gets no answer.
type conn struct{ io.ReadWriteCloser }

func (conn) LocalAddr() net.Addr              { return nil }
func (conn) RemoteAddr() net.Addr             { return nil }
func (conn) SetDeadline(time.Time) error      { return nil }
func (conn) SetReadDeadline(time.Time) error  { return nil }
func (conn) SetWriteDeadline(time.Time) error { return nil }
