//go:build linux

package local

import (
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/time/rate"

	"langbox/cgroups"
)

const (
	maxRefusals = 8 // that one command is told of

	// A search for a socket's owner is the daemon's work, outside the sandbox's CPU limit, so it is bounded.
	searchesPerSecond = 50
	maxSearchedFDs    = 4096
)

// refusals gives each refusal of the gateway to the command whose process was refused.
type refusals struct {
	limiter *rate.Limiter

	mu     sync.Mutex
	byLeaf map[*cgroups.Leaf][]string // guarded by mu; for the commands and managed processes that are not released
}

func newRefusals() *refusals {
	return &refusals{limiter: rate.NewLimiter(searchesPerSecond, searchesPerSecond), byLeaf: map[*cgroups.Leaf][]string{}}
}

func (r *refusals) watch(leaf *cgroups.Leaf) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.byLeaf[leaf] = nil
}

func (r *refusals) forget(leaf *cgroups.Leaf) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.byLeaf, leaf)
}

func (r *refusals) of(leaf *cgroups.Leaf) []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.byLeaf[leaf])
}

// add is called while the refused process still waits for its answer, and so still holds its socket.
func (r *refusals) add(from net.Addr, text string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for leaf, texts := range r.byLeaf {
		// Without cgroups, the processes of one command cannot be told from those of another.
		if !slices.Contains(texts, text) && (!leaf.Exists() || r.owns(leaf.PIDs(), from)) {
			r.byLeaf[leaf] = append(texts[max(0, len(texts)-maxRefusals+1):], text)
		}
	}
}

// owns reports whether one of the processes has the socket with that local address.
func (r *refusals) owns(pids []int, from net.Addr) bool {
	if len(pids) == 0 || !r.limiter.Allow() {
		return false
	}
	inodes, holder := socketInodes(pids)
	if len(inodes) == 0 {
		return false
	}
	_, portText, _ := net.SplitHostPort(from.String())
	port, _ := strconv.Atoi(portText)
	for _, table := range []string{from.Network(), from.Network() + "6"} {
		content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", holder, table)) // the process may have ended
		for line := range strings.Lines(string(content)) {
			const localAddress, inode = 1, 9
			if row := strings.Fields(line); len(row) > inode && strings.HasSuffix(row[localAddress], fmt.Sprintf(":%04X", port)) && inodes[row[inode]] {
				return true
			}
		}
	}
	return false
}

// socketInodes returns the sockets that the processes have open, and one of the processes that has any.
func socketInodes(pids []int) (inodes map[string]bool, holder int) {
	inodes, left := map[string]bool{}, maxSearchedFDs
	for _, pid := range pids {
		dir, err := os.Open(fmt.Sprintf("/proc/%d/fd", pid))
		if err != nil {
			continue
		}
		names, _ := dir.Readdirnames(left)
		_ = dir.Close()
		for _, name := range names {
			target, _ := os.Readlink(dir.Name() + "/" + name)
			if inode, ok := strings.CutPrefix(target, "socket:["); ok {
				inodes[strings.TrimSuffix(inode, "]")], holder = true, pid
			}
		}
		if left -= len(names); left == 0 {
			break
		}
	}
	return inodes, holder
}
