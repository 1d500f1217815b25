//go:build linux

package local

import (
	"bytes"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"langbox/cgroups"
)

const (
	maxRefusals = 8 // that one command is told of

	// The search for a socket's owner is the daemon's work, outside the sandbox's CPU limit, so it has a budget.
	// One step is about one readlink, and the rate is a few percent of a processor.
	stepsPerSecond = 20_000
	maxSteps       = 3 * stepsPerSecond
	stepsPerFile   = 10
	stepsPerTable  = 200
	maxSearchedFDs = 4096
)

// refusals gives each refusal of the gateway to the command whose process was refused.
type refusals struct {
	searching sync.Mutex // taken before mu; makes one search pay before the next starts
	budget    *rate.Limiter

	mu     sync.Mutex
	byLeaf map[*cgroups.Leaf][]string // guarded by mu; for each process that is not released
}

func newRefusals() *refusals {
	return &refusals{budget: rate.NewLimiter(stepsPerSecond, maxSteps), byLeaf: map[*cgroups.Leaf][]string{}}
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
	r.searching.Lock()
	defer r.searching.Unlock()
	r.mu.Lock()
	watched := maps.Clone(r.byLeaf)
	r.mu.Unlock()
	for leaf, texts := range watched {
		// Without cgroups, the processes of one command cannot be told from those of another.
		if slices.Contains(texts, text) || leaf.Exists() && !r.owns(leaf, from) {
			continue
		}
		r.mu.Lock()
		if _, still := r.byLeaf[leaf]; still {
			r.byLeaf[leaf] = append(texts[max(0, len(texts)-maxRefusals+1):], text)
		}
		r.mu.Unlock()
	}
}

func (r *refusals) spend(steps int) { r.budget.ReserveN(time.Now(), min(steps, maxSteps)) }

// owns reports whether a process of the leaf has the socket with that local address.
func (r *refusals) owns(leaf *cgroups.Leaf, from net.Addr) bool {
	if r.budget.Tokens() <= 0 {
		return false
	}
	pids := leaf.PIDs()
	inodes, holder, searched := socketInodes(pids)
	if r.spend((1+len(pids))*stepsPerFile + searched); len(inodes) == 0 {
		return false
	}
	local, _ := netip.ParseAddrPort(from.String())
	port := fmt.Sprintf(":%04X", local.Port())
	for _, table := range []string{from.Network(), from.Network() + "6"} {
		content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", holder, table)) // the process may have ended
		r.spend(stepsPerTable + bytes.Count(content, []byte("\n")))
		for line := range strings.Lines(string(content)) {
			const localAddress, inode = 1, 9
			row := strings.Fields(line)
			if len(row) > inode && strings.HasSuffix(row[localAddress], port) && inodes[row[inode]] {
				return true
			}
		}
	}
	return false
}

// socketInodes returns the sockets that the processes have open, a process that has any, and the descriptors searched.
func socketInodes(pids []int) (inodes map[string]bool, holder, searched int) {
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
	return inodes, holder, maxSearchedFDs - left
}
