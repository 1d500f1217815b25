//go:build linux

package stress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"

	"langbox/internal/expect"
	"langbox/internal/loose"
	"langbox/rpc/wire"
	"langbox/runtime"
	. "langbox/tests/harness"
)

const (
	tenants   = 4
	callers   = 8
	connCount = callers / tenants // each connection carries the calls of every tenant
)

// errWrong marks an answer that belongs to another call, or that shows damaged data. No fault excuses it.
var errWrong = errors.New("a wrong answer")

var (
	errSessionLost = errors.New("the session is gone, or has a new sandbox")
	errMessageLost = errors.New("a relayed message got no answer")
)

func wrongUnless(right bool, got, want any) error {
	if right {
		return nil
	}
	return fmt.Errorf("%w: got %.300v, want %.300v", errWrong, got, want)
}

// A connection is a control connection that reconnects after it breaks, as LangBot's does.
type connection struct {
	*Daemon

	mu   sync.Mutex
	conn *websocket.Conn // guarded by mu
	peer *wire.Peer      // guarded by mu; nil while it is broken
}

func (l *connection) open(ctx context.Context) (*wire.Peer, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.peer != nil {
		return l.peer, nil
	}
	conn, err := l.TryDial(ctx, "/rpc/ws", http.Header{})
	if err != nil {
		return nil, err
	}
	peer := &wire.Peer{Transport: wire.WebSocket(conn), Log: slog.New(slog.DiscardHandler)}
	go func() {
		_, _ = peer.Serve(context.Background()), conn.CloseNow()
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.peer == peer {
			l.peer = nil
		}
	}()
	config := Fields{"backend": l.Backend(), "local": Fields{"host_root": l.Dir + "/box"}, "limits": Fields{"max_sessions": 5000}}
	if err := peer.Call(ctx, "box_init", nil, config, nil); err != nil {
		return nil, errors.Join(err, conn.CloseNow())
	}
	l.conn, l.peer = conn, peer
	return peer, nil
}

func (l *connection) cut() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.peer != nil {
		_, l.peer = l.conn.CloseNow(), nil
	}
}

// A workload makes mixed calls for several tenants, whose sessions and skills have the same names, and checks every answer.
type workload struct {
	*Daemon
	fault   fault // the one under way; changed only while no caller runs
	conns   []*connection
	callers []*caller

	made, failed, wrong atomic.Int64
}

// A caller makes one call at a time, in sessions and a skill that no other caller uses.
type caller struct {
	*workload
	conn     *connection
	random   *rand.Rand
	scope    runtime.Scope
	name     string
	sessions []*trackedSession
	serial   int
	appended []string // lines whose writing to the workspace was confirmed
	skill    struct{ instructions, file trackedValue }
}

// A trackedSession is what a caller knows of one of its sessions.
type trackedSession struct {
	id, sandbox string
	more        Fields
	unknown     bool // a failed call may have deleted the session, or left a process in it
}

// A trackedValue may be the last confirmed write, or any write whose call failed.
type trackedValue struct {
	confirmed string
	unsure    []string
}

func (r *trackedValue) note(value string, err error) error {
	if err == nil {
		r.confirmed = value
	} else {
		r.unsure = append(r.unsure, value)
	}
	return err
}

func (r *trackedValue) check(got string) error {
	return wrongUnless(got == r.confirmed || slices.Contains(r.unsure, got), got, r.confirmed)
}

func newWorkload(d *Daemon, seed uint64) *workload {
	c := &workload{Daemon: d}
	for range connCount {
		l := &connection{Daemon: d}
		c.conns = append(c.conns, l)
		d.Cleanup(l.cut)
	}
	for i := range callers {
		one := &caller{
			workload: c, conn: c.conns[i/tenants], random: rand.New(rand.NewPCG(seed, uint64(i))), name: fmt.Sprint("c", i/tenants),
			scope: runtime.Scope{Instance: Instance, Workspace: fmt.Sprint("tenant", i%tenants), Generation: 1},
		}
		expect.NoError(d, one.call("box_create_skill", Fields{"skill": Fields{"name": one.name}}, nil))
		expect.NoError(d, one.updateSkill(nil))
		expect.NoError(d, one.writeSkillFile(nil))
		c.callers = append(c.callers, one)
	}
	return c
}

func (c *workload) each(work func(*caller)) {
	var all sync.WaitGroup
	for _, one := range c.callers {
		all.Go(func() { work(one) })
	}
	all.Wait()
}

// grow opens sessions until there are that many. The specs in more are added to the first caller's first sessions.
func (c *workload) grow(sessions int, more ...Fields) {
	for i, one := range c.callers {
		for len(one.sessions) < (sessions+callers-1-i)/callers {
			one.sessions = append(one.sessions, &trackedSession{id: fmt.Sprint(one.name, "-", len(one.sessions))})
		}
	}
	for i, spec := range more {
		c.callers[0].sessions[i].more = spec
	}
	c.each(func(one *caller) {
		for _, s := range one.sessions {
			if s.sandbox == "" && !c.Failed() {
				c.record(one.open(s))
			}
		}
	})
}

func (c *workload) record(err error) {
	switch {
	case err == nil:
	case errors.Is(err, errWrong):
		c.wrong.Add(1)
		c.Error(err)
	case c.fault.mayCause(err):
		c.failed.Add(1)
		time.Sleep(20 * time.Millisecond) // or a daemon that is down would be met by a busy loop
	default:
		c.failed.Add(1)
		c.Errorf("with %s: %v", cmp.Or(c.fault.name, "no fault"), err)
	}
}

// operations are what a caller does, each with its relative frequency.
var operations = []struct {
	weight int
	run    func(*caller, *trackedSession) error
}{
	{40, (*caller).exec}, {5, (*caller).appendToFile}, {20, (*caller).getSession}, {10, (*caller).ping}, {2, (*caller).listSessions},
	{3, (*caller).useProcess}, {1, (*caller).renew},
	{3, (*caller).updateSkill}, {3, (*caller).writeSkillFile}, {5, (*caller).readSkill}, {1, (*caller).addAndDeleteSkill},
}

// runUntil has every caller run random operations.
func (c *workload) runUntil(enough func() bool) {
	var weighted []func(*caller, *trackedSession) error
	for _, operation := range operations {
		for range operation.weight {
			weighted = append(weighted, operation.run)
		}
	}
	c.each(func(one *caller) {
		for !enough() && !c.Failed() {
			operation, s := pick(one.random, weighted), pick(one.random, one.sessions)
			if s.unknown {
				operation = (*caller).renew
			}
			c.record(operation(one, s))
		}
	})
}

func (c *workload) run(calls int) {
	end := c.made.Load() + int64(calls)
	c.runUntil(func() bool { return c.made.Load() >= end })
}

func pick[T any](random *rand.Rand, from []T) T { return from[random.IntN(len(from))] }

// expectAllIntact uses every session, and reads back every workspace and skill.
func (c *workload) expectAllIntact() {
	c.each(func(one *caller) {
		errs := []error{one.readSkill(nil), one.checkFile()}
		for _, s := range one.sessions {
			errs = append(errs, one.exec(s))
		}
		if err := errors.Join(errs...); err != nil {
			c.Errorf("%s of %s: %v", one.name, one.scope.Workspace, err)
		}
	})
}

func (c *caller) call(action string, data Fields, result any) error {
	ctx, cancel := context.WithTimeout(c.Context(), expect.Timeout)
	defer cancel()
	peer, err := c.conn.open(ctx)
	if err == nil {
		err = peer.Call(ctx, action, c.context(), data, result)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", action, err)
	}
	c.made.Add(1)
	return nil
}

func (c *caller) context() *wire.Context {
	return &wire.Context{Instance: Instance, Workspace: loose.String(c.scope.Workspace), Generation: 1}
}

func (c *caller) workspaceDir() string {
	return filepath.Join(c.Dir, "box/default/tenants", c.scope.Namespace())
}

// nonce returns a word that no other call has.
func (c *caller) nonce() string {
	c.serial++
	return fmt.Sprintf("%s.%s.%d.", c.scope.Workspace, c.name, c.serial)
}

func (c *caller) spec(s *trackedSession, more Fields) Fields {
	spec := c.Spec(Fields{"session_id": s.id, "host_path": c.workspaceDir(), "persistent": true}, s.more)
	maps.Copy(spec, more)
	return spec
}

// shell runs a script of built-in commands, since the image has nothing but sh.
func (c *caller) shell(s *trackedSession, script string) (string, error) {
	var result ExecResult
	err := c.call("box_exec", c.spec(s, Fields{"cmd": script}), &result)
	if err == nil && (result.Status != "completed" || result.ExitCode != 0) {
		err = fmt.Errorf("%q gave %+v", script, result)
	}
	return result.Stdout, err
}

func (c *caller) mark(s *trackedSession) string { return c.scope.Workspace + "/" + s.id }

type sessionState struct {
	ID      string `json:"session_id"`
	Sandbox string `json:"backend_session_id"`
}

func (c *caller) open(s *trackedSession) error {
	var session sessionState
	if err := c.call("box_create_session", c.spec(s, nil), &session); err != nil {
		return err
	}
	s.sandbox = session.Sandbox
	_, err := c.shell(s, "echo "+c.mark(s)+" >/tmp/mark")
	return err
}

func (c *caller) renew(s *trackedSession) error {
	err := c.call("box_delete_session", Fields{"session_id": s.id}, nil)
	if err == nil || s.unknown && strings.Contains(err.Error(), "BoxSessionNotFoundError:") {
		err = c.open(s)
	}
	s.unknown = err != nil
	return err
}

func (c *caller) exec(s *trackedSession) error {
	nonce := c.nonce()
	got, err := c.shell(s, "read mark </tmp/mark; echo "+nonce+"$mark")
	if err == nil && got == nonce {
		return errSessionLost
	}
	return cmp.Or(err, wrongUnless(got == nonce+c.mark(s), got, nonce+c.mark(s)))
}

func (c *caller) appendToFile(s *trackedSession) error {
	nonce := c.nonce()
	_, err := c.shell(s, "echo "+nonce+" >>"+c.name)
	if err == nil {
		c.appended = append(c.appended, nonce)
	}
	return err
}

func (c *caller) checkFile() error {
	text, _ := os.ReadFile(filepath.Join(c.workspaceDir(), c.name)) // with none, every entry is missing
	for _, nonce := range c.appended {
		if !strings.Contains(string(text), nonce+"\n") {
			return fmt.Errorf("%w: the workspace has lost %s", errWrong, nonce)
		}
	}
	return nil
}

func (c *caller) ping(*trackedSession) error { return c.call(wire.ActionPing, Fields{}, nil) }

func (c *caller) getSession(s *trackedSession) error {
	var got sessionState
	err := c.call("box_get_session", Fields{"session_id": s.id}, &got)
	if err == nil && got.ID == s.id && got.Sandbox != s.sandbox {
		return errSessionLost
	}
	return cmp.Or(err, wrongUnless(got.ID == s.id, got, *s))
}

func (c *caller) listSessions(s *trackedSession) error {
	var got struct{ Sessions []sessionState }
	err := c.call("box_get_sessions", Fields{}, &got)
	if err == nil && !slices.Contains(got.Sessions, sessionState{s.id, s.sandbox}) {
		return errSessionLost
	}
	return err
}

func (c *caller) startProcess(s *trackedSession, id, script string) error {
	spec := Fields{"process_id": id, "command": "sh", "args": []string{"-c", script}}
	return c.call("box_start_managed_process", Fields{"session_id": s.id, "spec": spec}, nil)
}

// attach connects as LangBot's relay client, whose socket the daemon keeps open across a restart.
func (c *caller) attach(ctx context.Context, s *trackedSession, id string) (*websocket.Conn, error) {
	return c.TryDial(ctx, fmt.Sprintf("/v1/sessions/%s-g1-%s/managed-process/%s/ws", c.scope.Namespace(), s.id, id),
		http.Header{"User-Agent": {LangBotsAgent}, "X-Langbot-Workspace-Id": {c.scope.Workspace}, "X-Langbot-Placement-Generation": {"1"}})
}

// echoes is a process that answers each line with a JSON string of its name and that line.
func echoes(name string) string { return `while read line; do echo "\"` + name + `$line\""; done` }

func (c *caller) echo(s *trackedSession, id, name string) (err error) {
	ctx, cancel := context.WithTimeout(c.Context(), expect.Timeout)
	defer cancel()
	if c.fault.mayCause(errMessageLost) { // the socket stays open, so only a timeout shows the loss
		timeout := time.AfterFunc(time.Second, cancel)
		defer func() {
			if !timeout.Stop() && err != nil && !errors.Is(err, errWrong) {
				err = errMessageLost
			}
		}()
	}
	conn, err := c.attach(ctx, s, id)
	if err != nil {
		return err
	}
	defer conn.CloseNow()
	c.serial++
	if err := conn.Write(ctx, websocket.MessageText, fmt.Append(nil, c.serial)); err != nil {
		return err
	}
	_, got, err := conn.Read(ctx)
	want := fmt.Sprintf(`"%s%d"`, name, c.serial)
	return cmp.Or(err, wrongUnless(string(got) == want, string(got), want))
}

func (c *caller) useProcess(s *trackedSession) error {
	name := c.nonce()
	err := c.startProcess(s, "p", echoes(name))
	if err == nil {
		err = c.echo(s, "p", name)
	}
	if err == nil {
		err = c.call("box_stop_managed_process", Fields{"session_id": s.id, "process_id": "p"}, nil)
	}
	s.unknown = err != nil
	return err
}

// longText returns a unique text that can take several disk blocks.
func (c *caller) longText() string { return strings.Repeat(c.nonce(), 1+c.random.IntN(1000)) }

func (c *caller) updateSkill(*trackedSession) error {
	text := c.longText()
	return c.skill.instructions.note(text, c.call("box_update_skill", Fields{"name": c.name, "skill": Fields{"instructions": text}}, nil))
}

func (c *caller) writeSkillFile(*trackedSession) error {
	text := c.longText()
	return c.skill.file.note(text, c.call("box_write_skill_file", Fields{"name": c.name, "path": "notes", "content": text}, nil))
}

func (c *caller) instructionsOf(name string) (string, error) {
	var got struct{ Skill struct{ Instructions string } }
	err := c.call("box_get_skill", Fields{"name": name}, &got)
	return strings.TrimSpace(got.Skill.Instructions), err
}

func (c *caller) readSkill(*trackedSession) error {
	var file struct{ Content string }
	instructions, err := c.instructionsOf(c.name)
	err = cmp.Or(err, c.call("box_read_skill_file", Fields{"name": c.name, "path": "notes"}, &file))
	return cmp.Or(err, c.skill.instructions.check(instructions), c.skill.file.check(file.Content))
}

func (c *caller) addAndDeleteSkill(*trackedSession) error {
	text := c.longText()
	name := fmt.Sprint("brief-", c.name, "-", c.serial)
	if err := c.call("box_create_skill", Fields{"skill": Fields{"name": name, "instructions": text}}, nil); err != nil {
		return err
	}
	got, err := c.instructionsOf(name)
	return cmp.Or(err, wrongUnless(got == text, got, text), c.call("box_delete_skill", Fields{"name": name}, nil))
}
