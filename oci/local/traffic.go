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

	"langbox/box"
	"langbox/cgroups"
	"langbox/internal/gateway"
)

const (
	maxRefusals = 8 // that one command is told of

	backgroundDelay = time.Minute // for which traffic is collected into one record

	// The search for a socket's owner is the daemon's work, outside the sandbox's CPU limit, so it has a budget.
	// One step is about one readlink, and the rate is a few percent of a processor.
	stepsPerSecond = 20_000
	maxSteps       = 3 * stepsPerSecond
	stepsPerFile   = 10
	stepsPerTable  = 200
	maxSearchedFDs = 4096
)

// traffic gives each connection and refusal of the gateway to the command whose process has made it.
type traffic struct {
	session box.Session // set before the gateway starts

	searching sync.Mutex // taken before mu; makes one search pay before the next starts
	budget    *rate.Limiter

	mu         sync.Mutex
	byLeaf     map[*cgroups.Leaf]*account // guarded by mu; for each process that is not released
	background box.Hosts                  // guarded by mu; what no result will have
}

type account struct {
	refused []string
	hosts   box.Hosts
	closed  bool // the process has its result, or will get none
}

func newTraffic() *traffic {
	return &traffic{budget: rate.NewLimiter(stepsPerSecond, maxSteps), byLeaf: map[*cgroups.Leaf]*account{}}
}

func (t *traffic) watch(leaf *cgroups.Leaf) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byLeaf[leaf] = &account{}
}

// take returns what belongs in the result of a process. Later traffic of its tree counts as background.
func (t *traffic) take(leaf *cgroups.Leaf) (taken account) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if a := t.byLeaf[leaf]; a != nil {
		taken, *a = *a, account{closed: true}
	}
	return taken
}

// forget records as background what no result has taken.
func (t *traffic) forget(leaf *cgroups.Leaf) {
	t.record(t.take(leaf).hosts)
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.byLeaf, leaf)
}

func (t *traffic) flush() {
	t.mu.Lock()
	hosts := t.background
	t.background = nil
	t.mu.Unlock()
	t.record(hosts)
}

func (t *traffic) record(hosts box.Hosts) {
	if hosts != nil && t.session.Background != nil {
		t.session.Background(hosts)
	}
}

// meter is called while the process still waits for its answer, and so still holds its socket.
func (t *traffic) meter(from net.Addr) gateway.Meter {
	owners := t.ownersOf(from)
	return func(host string, more box.Traffic, refusal string) {
		if t.session.Counted != nil {
			t.session.Counted(host, more)
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		if owners = slices.DeleteFunc(owners, func(a *account) bool { return a.closed }); len(owners) == 0 {
			if t.background == nil {
				time.AfterFunc(backgroundDelay, t.flush)
			}
			t.background.Add(host, more)
		}
		for _, a := range owners {
			a.hosts.Add(host, more)
			if refusal != "" && !slices.Contains(a.refused, refusal) {
				a.refused = append(a.refused[max(0, len(a.refused)-maxRefusals+1):], refusal)
			}
		}
	}
}

func (t *traffic) ownersOf(from net.Addr) (owners []*account) {
	t.searching.Lock()
	defer t.searching.Unlock()
	t.mu.Lock()
	watched := maps.Clone(t.byLeaf)
	t.mu.Unlock()
	for leaf, a := range watched {
		// Without cgroups, the processes of one command cannot be told from those of another.
		if !leaf.Exists() || len(watched) == 1 && leaf.HasNoBackground() || t.findHolder(leaf.PIDs, from) != 0 {
			owners = append(owners, a)
		}
	}
	return owners
}

func (t *traffic) spend(steps int) { t.budget.ReserveN(time.Now(), min(steps, maxSteps)) }

// holderIn returns the process of a sandbox that has the socket with that local address, or 0.
func (t *traffic) holderIn(tree *cgroups.Tree, from net.Addr) (pid int) {
	t.searching.Lock()
	defer t.searching.Unlock()
	return t.findHolder(tree.PIDs, from)
}

func (t *traffic) findHolder(list func() []int, from net.Addr) (pid int) {
	if t.budget.Tokens() <= 0 {
		return 0
	}
	pids := list()
	inodes, holder, searched := socketInodes(pids)
	if t.spend((1+len(pids))*stepsPerFile + searched); len(inodes) == 0 {
		return 0
	}
	local, _ := netip.ParseAddrPort(from.String())
	port := fmt.Sprintf(":%04X", local.Port())
	for _, table := range []string{from.Network(), from.Network() + "6"} {
		content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", holder, table)) // the process may have ended
		t.spend(stepsPerTable + bytes.Count(content, []byte("\n")))
		for line := range strings.Lines(string(content)) {
			const localAddress, inode = 1, 9
			row := strings.Fields(line)
			if len(row) > inode && strings.HasSuffix(row[localAddress], port) && inodes[row[inode]] != 0 {
				return inodes[row[inode]]
			}
		}
	}
	return 0
}

// socketInodes returns the process of each open socket, a process that has any, and the descriptors searched.
func socketInodes(pids []int) (inodes map[string]int, holder, searched int) {
	inodes, left := map[string]int{}, maxSearchedFDs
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
				inodes[strings.TrimSuffix(inode, "]")], holder = pid, pid
			}
		}
		if left -= len(names); left == 0 {
			break
		}
	}
	return inodes, holder, maxSearchedFDs - left
}
