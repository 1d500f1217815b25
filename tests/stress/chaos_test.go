//go:build linux

package stress

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/containerd/containerd/v2/client"
	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/agent/link"
	"langbox/internal/expect"
	"langbox/internal/loose"
	"langbox/internal/proc"
	"langbox/rpc/wire"
	. "langbox/tests/harness"
)

// A chaos injects faults into a daemon under a workload. The seed fixes the faults and their pauses, but not the calls that they interrupt.
type chaos struct {
	*workload
	random     *rand.Rand
	containerd *ContainerdServer // nil for a jail
	exited     chan struct{}     // of the latest daemon
	startup    time.Duration     // how long the latest whole start took
	starts     int

	canary        *caller // has a session and a process that must survive every fault
	canarySession trackedSession
}

const chaosPort = "54101" // a daemon takes over only from one with the same port

func TestStressOfFaults(t *testing.T) {
	ForEach(t, []Setting{{Engine: "builtin"}, {Engine: "containerd"}}, func(t *testing.T, s Setting) {
		seed := stressSeed(t)
		c := &chaos{random: rand.New(rand.NewPCG(seed, callers))}
		d := c.setUp(t, s)
		before := d.HostResources(c.containerd)
		c.workload = &workload{Daemon: d}
		c.start()
		c.workload = newWorkload(d, seed)
		idle := c.warmUp()
		c.grow(callers+tenants, Fields{"network": "on"}) // whose scratch space is on a loop device
		c.startCanary(Fields{"workspace_quota_mb": 16})

		injected := c.injectFaults(stressSize(t, "ROUNDS", 1))
		t.Logf("%d faults in %d starts: %d calls answered, %d failed, %d misrouted or damaged", injected, c.starts, c.made.Load(), c.failed.Load(), c.wrong.Load())
		if t.Failed() {
			return
		}
		c.expectAllIntact()
		c.expectIntactSkills()

		expect.NoError(t, c.callers[0].call("box_shutdown", Fields{}, nil))
		d.ExpectToShrinkTo(idle)
		c.end(syscall.SIGINT)
		expect.Equal(t, "the exit status", d.Process.ProcessState.ExitCode(), 0)
		output, err := d.QuotaCommand("release", "--all")
		expect.Equal(t, "the error of a release, after "+output, err, nil)
		expect.NoError(t, c.canary.checkFile())
		d.ExpectNoLeaks(before, c.containerd)
	})
}

// setUp puts the state directory and the workspaces on small tmpfs mounts.
func (c *chaos) setUp(t *testing.T, s Setting) *Daemon {
	if s.Engine == "containerd" {
		c.containerd = NewContainerd(t)
		t.Cleanup(c.containerd.Destroy)
		c.containerd.Load(t, ShellOnly(t).DockerArchive(t, box.DefaultImage))
		s.Socket = c.containerd.Socket
	}
	s.Operator = "storage: {images: true, scratch_mb: 16}"
	s.Prepare(t)
	for _, disk := range []string{s.Dir + "/state", s.Dir + "/box"} {
		expect.NoError(t, os.MkdirAll(disk, 0o755))
		expect.NoError(t, unix.Mount("tmpfs", disk, "tmpfs", 0, "size=64m,mode=755"))
		t.Cleanup(func() { expect.NoError(t, unix.Unmount(disk, unix.MNT_DETACH)) })
	}
	d := &Daemon{TB: t, Setting: s, Address: "127.0.0.1:" + chaosPort}
	t.Cleanup(func() {
		if t.Failed() && c.exited != nil {
			c.end(syscall.SIGKILL)
			d.Invoke(t, "", "sweep")
			_, _ = d.QuotaCommand("release", "--all") // the test has failed already
			warnings := regexp.MustCompile(`(?m)^.*level=INFO.*\n`).ReplaceAllString(d.Logged(), "")
			t.Logf("the end of the daemons' warnings:\n%s", warnings[max(0, len(warnings)-8000):])
		}
	})
	return d
}

// startCanary opens the canary's session, and starts its process.
func (c *chaos) startCanary(spec Fields) {
	c.canary = &caller{workload: &workload{Daemon: c.Daemon}, conn: &connection{Daemon: c.Daemon}, name: "canary", scope: Scope}
	c.canarySession = trackedSession{id: "s", more: spec}
	w, s := c.canary, &c.canarySession
	expect.NoError(c, w.open(s))
	expect.NoError(c, w.appendToFile(s))
	expect.NoError(c, w.startProcess(s, "p", echoes("canary")))
	w.conn.cut()
}

func (c *chaos) expectCanary(after string) {
	w, s := c.canary, &c.canarySession
	defer w.conn.cut()
	if err := cmp.Or(w.getSession(s), w.exec(s), w.echo(s, "p", "canary"), w.checkFile()); err != nil {
		c.Errorf("the canary's session, after %q: %v", after, err)
	}
}

// A fault is one kind of failure, and the errors that callers may get from it. Any other error fails the test.
type fault struct {
	name   string
	inject func()
	errors []*regexp.Regexp
}

func (f fault) mayCause(err error) bool {
	return slices.ContainsFunc(f.errors, func(allowed *regexp.Regexp) bool { return allowed.MatchString(err.Error()) })
}

func (c *chaos) faults() []fault {
	var (
		disconnected = regexp.MustCompile(`connection (refused|reset|closed)|broken pipe|use of closed network connection|EOF$|server closed idle connection`)
		stopping     = regexp.MustCompile(`the runtime is restarting|langbox received the signal terminated`)
		messageLost  = regexp.MustCompile(errMessageLost.Error())
		sessionLost  = regexp.MustCompile(errSessionLost.Error() + `|BoxSessionNotFoundError:`)
		commandLost  = regexp.MustCompile(box.ErrSandboxDead.Error() + "|" + link.ErrLost.Error())                                     // it was running, or starting
		processLost  = regexp.MustCompile(`101 but got 400|close frame: status = StatusNormalClosure|BoxManagedProcessNotFoundError:`) // before, during and after a relay
		// dash has its own words.
		diskFull    = regexp.MustCompile(`(?i)no space left|echo: I/O error|is nearly full`)
		backendDown = regexp.MustCompile(`BoxBackendUnavailableError:`)
	)
	type patterns = []*regexp.Regexp
	faults := []fault{
		{"kill in a start", c.killWhileStarting, patterns{disconnected, messageLost, stopping}},
		{"kill in a stop", c.killWhileStopping, patterns{disconnected, messageLost, stopping}},
		{"kill", func() { c.restart(syscall.SIGKILL) }, patterns{disconnected, messageLost}},
		{"term", func() { c.restart(syscall.SIGTERM) }, patterns{disconnected, messageLost, stopping}},
		{"stall", c.stall, patterns{disconnected, messageLost, stopping}},
		{"cut", func() { pick(c.random, c.conns).cut() }, patterns{disconnected}},
		{"kill an agent", c.killAgent, patterns{sessionLost, commandLost, processLost}},
		{"fill a disk", c.fillDisk, patterns{disconnected, messageLost, sessionLost, diskFull}},
	}
	if c.containerd != nil {
		faults = append(faults, fault{"kill containerd", c.killContainerd, patterns{disconnected, messageLost, backendDown}})
	}
	return faults
}

// injectFaults injects every fault once in each round, in random order, and returns their number.
func (c *chaos) injectFaults(rounds int) (count int) {
	faults := c.faults()
	for range rounds {
		for _, i := range c.random.Perm(len(faults)) {
			if !c.Failed() {
				c.runThrough(faults[i])
				c.recoverFromFault()
				count++
			}
		}
	}
	for _, sign := range []string{"DATA RACE", "panic:", "fatal error:", "fault in a request"} {
		if _, rest, found := strings.Cut(c.Logged(), sign); found {
			c.Errorf("%s%.4000s", sign, rest)
		}
	}
	return count
}

// runThrough keeps the callers at work from before a fault until calls are answered again.
func (c *chaos) runThrough(f fault) {
	c.fault = f
	var over atomic.Bool
	var running sync.WaitGroup
	running.Go(func() { c.runUntil(over.Load) })
	defer running.Wait()
	defer over.Store(true)
	c.pause(100 * time.Millisecond)
	f.inject()
	c.awaitProgress()
}

// recoverFromFault brings every session to a known state, so that the next fault is not blamed for this one's damage.
func (c *chaos) recoverFromFault() {
	c.each(func(one *caller) {
		for _, s := range one.sessions {
			if !proc.Await(expect.Timeout, func() bool {
				check := one.exec
				if s.unknown {
					check = one.renew
				}
				err := check(s)
				c.record(err)
				s.unknown = err != nil
				return err == nil || c.Failed()
			}) {
				c.Errorf("session %s did not recover from %q", s.id, c.fault.name)
			}
		}
	})
	c.expectCanary(c.fault.name)
	c.fault = fault{}
}

func (c *chaos) pause(most time.Duration) {
	time.Sleep(time.Duration(c.random.Float64() * float64(most)))
}

func (c *chaos) awaitProgress() {
	enough := c.made.Load() + 3*callers
	expect.Eventually(c, "calls are answered", func() bool { return c.made.Load() >= enough || c.Failed() || c.hasExited() })
	if c.hasExited() {
		c.Fatal("the daemon has ended by itself: ", c.Process.ProcessState)
	}
}

func (c *chaos) hasExited() bool {
	select {
	case <-c.exited:
		return true
	default:
		return false
	}
}

func (c *chaos) spawn() {
	log, err := os.OpenFile(c.Dir+"/log", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	expect.NoError(c, err)
	defer log.Close()
	process, exited := c.Command("serve", "--ws-control-port", chaosPort), make(chan struct{})
	process.Stderr = log
	expect.NoError(c, process.Start())
	go func() {
		defer close(exited)
		_ = process.Wait() // it is in ProcessState
	}()
	c.Process, c.exited = process, exited
	c.starts++
}

func (c *chaos) start() {
	began := time.Now()
	c.spawn()
	probe := &connection{Daemon: c.Daemon}
	defer probe.cut()
	expect.Eventually(c, "the daemon serves", func() bool {
		_, err := probe.open(c.Context())
		return err == nil || c.hasExited()
	})
	if c.hasExited() {
		c.Fatal("the daemon did not start")
	}
	c.startup = time.Since(began)
}

func (c *chaos) end(signal syscall.Signal) {
	_ = c.Process.Process.Signal(signal) // it may have exited
	expect.Eventually(c, "the daemon has ended", c.hasExited)
}

func (c *chaos) restart(signal syscall.Signal) {
	c.end(signal)
	c.start()
}

func (c *chaos) killWhileStarting() {
	for range 4 {
		c.end(syscall.SIGKILL)
		c.spawn()
		c.pause(c.startup)
	}
	c.restart(pick(c.random, []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM}))
}

func (c *chaos) killWhileStopping() {
	expect.NoError(c, c.Process.Process.Signal(syscall.SIGTERM))
	c.pause(20 * time.Millisecond)
	c.restart(syscall.SIGKILL)
}

// killAgent finds an agent by the cgroups that the state directory records.
func (c *chaos) killAgent() {
	expect.Eventually(c, "an agent is killed", func() bool {
		records, _ := filepath.Glob(c.Dir + "/state/runs/*/*/cgroup.json")
		record := pick(c.random, records)
		var tops []struct{ Path string }
		if text, _ := os.ReadFile(record); json.Unmarshal(text, &tops) != nil || strings.Contains(record, c.canarySession.sandbox) {
			return false
		}
		members, _ := os.ReadFile(tops[0].Path + "/agent/cgroup.procs")
		first, _, _ := strings.Cut(string(members), "\n")
		pid, _ := strconv.Atoi(first)
		return pid > 0 && syscall.Kill(pid, syscall.SIGKILL) == nil
	})
}

// killContainerd kills containerd while containers are created and deleted, and may restart the daemon before containerd.
func (c *chaos) killContainerd() {
	defer c.churn()()
	c.pause(300 * time.Millisecond)
	expect.NoError(c, c.containerd.Process.Process.Kill())
	_ = c.containerd.Process.Wait()
	if c.pause(100 * time.Millisecond); c.random.IntN(2) == 0 {
		c.restart(syscall.SIGKILL)
	}
	c.containerd.Start(c)
}

// extra returns one more caller, on its own connection, whose calls do not count as the workload's progress.
func (c *chaos) extra(name string) *caller {
	return &caller{workload: &workload{Daemon: c.Daemon}, conn: &connection{Daemon: c.Daemon}, name: name, scope: c.callers[0].scope}
}

// churn makes and deletes a session, until stop is called.
func (c *chaos) churn() (stop func()) {
	one, s := c.extra("churn"), &trackedSession{id: "churn", unknown: true}
	var over atomic.Bool
	var work sync.WaitGroup
	work.Go(func() {
		for !over.Load() {
			c.record(one.renew(s))
		}
	})
	return func() {
		over.Store(true)
		work.Wait()
		one.conn.cut()
	}
}

// fillDisk may restart the daemon while the disk is full.
func (c *chaos) fillDisk() {
	defer c.churn()()
	filler, err := os.Create(c.Dir + pick(c.random, []string{"/state", "/state", "/box"}) + "/filler")
	expect.NoError(c, err)
	block := make([]byte, 1<<20)
	for range 10 { // to take any space that is freed meanwhile
		for err = nil; err == nil; {
			_, err = filler.Write(block)
		}
		expect.Mentions(c, err, "no space left")
		c.pause(30 * time.Millisecond)
	}
	pick(c.random, c.conns).cut()
	if c.awaitProgress(); c.random.IntN(2) == 0 {
		c.restart(syscall.SIGKILL)
	}
	expect.NoError(c, cmp.Or(filler.Close(), os.Remove(filler.Name())))
}

// stall has the daemon write to a control connection and a relay that nobody reads, and may stop it meanwhile.
func (c *chaos) stall() {
	one, s := c.extra("stall"), &trackedSession{id: "stall"}
	defer one.conn.cut()
	expect.Eventually(c, "a process writes without end", func() bool { // containerd may only just be back
		return one.open(s) == nil && one.startProcess(s, "p", `while :; do printf '"%09999d"\n' 0; done`) == nil
	})
	relay, err := one.attach(c.Context(), s, "p")
	expect.NoError(c, err)
	defer relay.CloseNow()
	control, err := c.TryDial(c.Context(), "/rpc/ws", http.Header{})
	expect.NoError(c, err)
	defer control.CloseNow()
	const replies = 8 // of a megabyte each, which is more than the sockets hold
	done := one.nonce() + fmt.Sprint(c.random.Uint64())
	for i := range replies {
		data := one.spec(s, Fields{"cmd": "printf %01000000d 0; echo >>/tmp/" + done})
		expect.NoError(c, control.Write(c.Context(), websocket.MessageText, JSONOf(c, Fields{"seq_id": i, "action": "box_exec", "context": one.context(), "data": data})))
	}
	expect.Eventually(c, "the commands have finished", func() bool {
		count, _ := one.shell(s, "n=0; while read l; do n=$((n+1)); done </tmp/"+done+"; echo $n")
		return count == fmt.Sprint(replies)
	})
	if c.awaitProgress(); c.random.IntN(2) == 0 {
		c.restart(syscall.SIGTERM)
	}
	c.record(one.call("box_delete_session", Fields{"session_id": s.id}, nil))
}

// expectIntactSkills expects no staged file, and no partly written skill.
func (c *chaos) expectIntactSkills() {
	for _, one := range c.callers[:tenants] {
		expect.NoError(c, one.call("box_list_skills", Fields{}, nil))
	}
	whole := regexp.MustCompile(`^((c\d|brief-c\d-\d+)/SKILL\.md|c\d/notes)$`)
	leaves := Shell(c, `find "$1"/box/skills/tenants/*/ -mindepth 1 \( -type f -o -empty \) -printf '%P\n'`, c.Dir)
	expect.Equal(c, "what is left among the skills", slices.DeleteFunc(strings.Fields(leaves), whole.MatchString), []string{})
}

func TestADiskThatWasFullCostsNoSessionAndNoFence(t *testing.T) {
	c := &chaos{}
	d := c.setUp(t, Setting{Engine: "builtin"})
	c.workload = &workload{Daemon: d}
	c.start()
	c.startCanary(nil)
	w := c.canary
	call := func(generation loose.Int) error {
		peer, err := w.conn.open(t.Context())
		expect.NoError(t, err)
		return peer.Call(t.Context(), "box_status", &wire.Context{Instance: Instance, Workspace: "other", Generation: generation}, Fields{}, nil)
	}
	Shell(t, `! cat /dev/zero >"$1/state/filler"`, d.Dir)
	expect.NoError(t, call(2))
	expect.NoError(t, os.Remove(d.Dir+"/state/filler"))
	w.conn.cut()
	c.restart(syscall.SIGTERM)
	c.expectCanary("a full disk")
	expect.Mentions(t, call(1), "Stale")
	c.end(syscall.SIGINT)
}

func TestATaskThatHasLostItsRecordIsRemoved(t *testing.T) {
	c := SharedContainerd(t)
	d := StartDaemon(t, Setting{Engine: "containerd"})
	sandbox := d.Create()
	d.Kill()
	direct, err := client.New(c.Socket, client.WithDefaultNamespace("langbox"))
	expect.NoError(t, err)
	expect.NoError(t, cmp.Or(direct.ContainerService().Delete(t.Context(), sandbox), direct.Close()))
	expect.Mentions(t, c.List(t, "tasks"), sandbox)
	expect.Equal(t, "the status of a sweep", d.Invoke(t, "", "sweep").Code, 0)
	expect.Equal(t, "whether the task is left", strings.Contains(fmt.Sprint(c.List(t, "tasks")), sandbox), false)
	d.ExpectNothingLeft(sandbox)
}

func TestASweepKillsOnlyAShimWithNoTask(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "containerd"})
	d.Prints("echo kept >/tmp/mark", "")
	shims := func() int { return len(ProcessesWith("-address\x00" + d.Socket)) }
	before := shims()
	// This is what containerd has done when it is killed just before it creates a task.
	Shell(t, `cd "$1"; echo {} >config.json; mkfifo log; exec 3<>log
		TTRPC_ADDRESS=$2.ttrpc containerd-shim-runc-v2 -namespace langbox -address "$2" -id stray start`, Scratch(t), d.Socket)
	expect.Equal(t, "the shims before the sweep", shims(), before+1)
	expect.Equal(t, "the status of a sweep", d.Invoke(t, "", "sweep").Code, 0)
	expect.Eventually(t, "the unused shim is gone", func() bool { return shims() == before })
	d.Prints("cat /tmp/mark", "kept")
}
