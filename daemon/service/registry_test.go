package service

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"testing"
	"time"

	"langbox/box"
	"langbox/hostexec"
	"langbox/internal/expect"
	"langbox/internal/loose"
	"langbox/internal/statedir"
	"langbox/runtime"
	"langbox/runtime/config"
	"langbox/runtime/session"
)

func newRegistry(t *testing.T) *Registry {
	state, err := statedir.Open(t.TempDir() + "/state")
	expect.NoError(t, err)
	operator := config.DefaultOperator()
	operator.RequireLimits = new(loose.Bool(false)) // the backend has no cgroups
	r := NewRegistry(&runtime.Runtime{
		Backends: []box.Backend{hostexec.NewUnlimited()}, State: state, Operator: operator,
		IdleTTL: 300 * time.Second, Log: slog.New(slog.DiscardHandler),
	})
	t.Cleanup(func() { r.Close((*runtime.Principal).Close) })
	return r
}

func newClient(instance string) client {
	identity := runtime.Identity{User: box.CurrentUser(), Workdir: "/bot"}
	return client{Identity: identity, Instance: instance, Token: strings.Repeat("t", 32)}
}

func tryAttach(r *Registry, c client) (*bridge, error) {
	return r.attach(c, func(identity runtime.Identity) *runtime.Principal {
		return r.runtime.NewPrincipal(identity, config.Sections{"backend": []byte(`"host"`)})
	})
}

func attach(t *testing.T, r *Registry, client client) *bridge {
	t.Helper()
	attached, err := tryAttach(r, client)
	expect.NoError(t, err)
	return attached
}

func startProcess(t *testing.T, attached *bridge) {
	w, err := attached.entry.principal.Enter(t.Context(), runtime.Scope{Generation: 1})
	expect.NoError(t, err)
	_, err = w.Create(t.Context(), &box.Request{Session: "s", Spec: box.DefaultSpec()})
	expect.NoError(t, err)
	_, err = w.StartProcess(t.Context(), "s", &session.ProcessSpec{ID: "p", Command: "cat", Dir: box.WorkspacePath})
	expect.NoError(t, err)
}

func isFree(port uint16) bool {
	listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port))
	return err == nil && listener.Close() == nil
}

func TestWhatMakesAPrincipalTheSame(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*client)
		same   bool
	}{
		"token":             {func(c *client) { c.Token += "2" }, true},
		"spelling":          {func(c *client) { c.Identity.Workdir = "/bot/" }, true},
		"another variable":  {func(c *client) { c.Identity.Env = []string{"SHLVL=2", "LANGBOT_BOX_CONTROL_TOKEN=x"} }, true},
		"a variable we use": {func(c *client) { c.Identity.Env = []string{"E2B_API_KEY=new"} }, false},
		"groups":            {func(c *client) { c.Identity.User.Groups = []int{7} }, false},
		"user":              {func(c *client) { c.Identity.User.UID++ }, false},
		"instance":          {func(c *client) { c.Instance = "j" }, false},
		"directory":         {func(c *client) { c.Identity.Workdir = "/other" }, false},
	} {
		r, client := newRegistry(t), newClient("i")
		first := attach(t, r, client)
		r.detach(first.entry)
		c.change(&client)
		expect.Equal(t, "the same after a change of "+name, attach(t, r, client).entry == first.entry, c.same)
	}
}

func TestAClientSurvivesJSONWithoutTheDaemonsVariables(t *testing.T) {
	t.Setenv("E2B_API_KEY", "the daemon's")
	e := attach(t, newRegistry(t), newClient("i")).entry
	stored, err := json.Marshal(e.client)
	expect.NoError(t, err)
	var restored client
	expect.NoError(t, json.Unmarshal(stored, &restored))
	expect.Equal(t, "the client", restored, e.client)
	expect.Equal(t, "its variables", e.principal.Identity().Env, []string{})
}

func TestPrincipalsAreBounded(t *testing.T) {
	r := newRegistry(t)
	var conns []*bridge
	for i := range maxPrincipals {
		client := newClient(fmt.Sprint(i))
		client.Token, client.Identity.User.UID = "", client.Identity.User.UID+i/maxPrincipalsPerUser
		conns = append(conns, attach(t, r, client))
	}
	extra, stranger := newClient("extra"), newClient("extra")
	stranger.Identity.User.UID += maxPrincipals
	_, err := tryAttach(r, stranger)
	expect.Mentions(t, err, "the service has 256")

	startProcess(t, conns[0])
	r.detach(conns[0].entry)
	_, err = tryAttach(r, extra)
	expect.Mentions(t, err, "this user has 16")
	r.detach(conns[1].entry)
	attach(t, r, extra)
	expect.Equal(t, "the sessions of the one that was kept", conns[0].entry.principal.Counts().Sessions, 1)
}

func TestWhatALangBotThatIsGoneKeeps(t *testing.T) {
	r := newRegistry(t)
	attached := attach(t, r, newClient("i"))
	r.detach(attached.entry)
	expect.Equal(t, "the port of one that runs nothing is free", isFree(attached.port), true)

	r.portTimeout = time.Hour
	attached = attach(t, r, newClient("i"))
	startProcess(t, attached)
	r.detach(attached.entry)
	expect.Equal(t, "the port of one with a process is free", isFree(attached.port), false)

	r.portTimeout = 0
	moved := attach(t, r, newClient("i"))
	expect.Equal(t, "the earlier port is free", isFree(attached.port) || moved.port == attached.port, true)
	r.detach(moved.entry)
	expect.Eventually(t, "the port is free", func() bool { return isFree(moved.port) })
	expect.Equal(t, "its processes", attached.entry.principal.Counts().Running, 1)

	r.sessionTimeout = 0
	r.detach(attach(t, r, newClient("i")).entry)
	expect.Eventually(t, "its sessions are gone", func() bool { return attached.entry.principal.Counts().Running == 0 })
}

func TestAPortIsFreedThoughAChildHasItsSocket(t *testing.T) {
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	expect.NoError(t, err)
	copied, err := listener.File()
	expect.NoError(t, err)
	defer copied.Close()
	unlisten(listener)
	expect.Equal(t, "the port is free", isFree(portOf(listener)), true)
}

func TestABridgeKnowsThatALaterBridgeGaveUpItsPort(t *testing.T) {
	r, client := newRegistry(t), newClient("i")
	first := attach(t, r, client)
	client.RelayPort = attach(t, r, newClient("other")).port
	second := attach(t, r, client)
	expect.NoError(t, r.holdPort(second))
	expect.Mentions(t, r.holdPort(first), "a later bridge")
}

func TestWhatABridgeCannotAskFor(t *testing.T) {
	r := newRegistry(t)
	for says, change := range map[string]func(*client){
		"absolute path": func(c *client) { c.Identity.Workdir = "bot" },
		"is not set":    func(c *client) { c.Instance = "" },
		"must match":    func(c *client) { c.Instance = "a\nb" },
		"32 characters": func(c *client) { c.Token = "short" },
		"together":      func(c *client) { c.Identity.Env = []string{"PATH=" + strings.Repeat("x", maxEnv)} },
	} {
		client := newClient("i")
		change(&client)
		_, err := tryAttach(r, client)
		expect.Mentions(t, err, says)
	}
	other := newClient("i")
	other.RelayPort = attach(t, r, other).port
	other.Identity.User.UID++
	expect.Mentions(t, attach(t, r, other).portErr, "another user's")
}
