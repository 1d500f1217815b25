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
		IdleTTL: runtime.DefaultIdleTTL, Log: slog.New(slog.DiscardHandler),
	})
	t.Cleanup(r.Close)
	return r
}

func newClient(instance string) Client {
	return Client{Identity: runtime.Identity{User: box.CurrentUser(), Workdir: "/bot"}, Instance: instance, Token: strings.Repeat("t", 32)}
}

func attach(t *testing.T, r *Registry, client Client) *Conn {
	t.Helper()
	attached, err := r.Attach(client, config.Sections{"backend": []byte(`"host"`)})
	expect.NoError(t, err)
	return attached
}

func startProcess(t *testing.T, attached *Conn) {
	w, err := attached.entry.principal.Enter(t.Context(), runtime.Scope{Generation: 1})
	expect.NoError(t, err)
	_, err = w.Create(t.Context(), &box.Request{Session: "s", Spec: *new(box.DefaultSpec())})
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
		change func(*Client)
		same   bool
	}{
		"token":             {func(c *Client) { c.Token += "2" }, true},
		"spelling":          {func(c *Client) { c.Identity.Workdir = "/bot/" }, true},
		"another variable":  {func(c *Client) { c.Identity.Env = []string{"SHLVL=2", "LANGBOT_BOX_CONTROL_TOKEN=x"} }, true},
		"a variable we use": {func(c *Client) { c.Identity.Env = []string{"E2B_API_KEY=new"} }, false},
		"groups":            {func(c *Client) { c.Identity.User.Groups = []int{7} }, false},
		"user":              {func(c *Client) { c.Identity.User.UID++ }, false},
		"instance":          {func(c *Client) { c.Instance = "j" }, false},
		"directory":         {func(c *Client) { c.Identity.Workdir = "/other" }, false},
	} {
		r, client := newRegistry(t), newClient("i")
		first := attach(t, r, client)
		first.Detach()
		c.change(&client)
		expect.Equal(t, "the same after a change of "+name, attach(t, r, client).entry == first.entry, c.same)
	}
}

func TestAClientSurvivesJSONWithoutTheDaemonsVariables(t *testing.T) {
	t.Setenv("E2B_API_KEY", "the daemon's")
	e := attach(t, newRegistry(t), newClient("i")).entry
	stored, err := json.Marshal(e.client)
	expect.NoError(t, err)
	var restored Client
	expect.NoError(t, json.Unmarshal(stored, &restored))
	expect.Equal(t, "the client", restored, e.client)
	expect.Equal(t, "its variables", e.principal.Identity().Env, []string{})
}

func TestPrincipalsAreBounded(t *testing.T) {
	r := newRegistry(t)
	var conns []*Conn
	for i := range maxPrincipals {
		client := newClient(fmt.Sprint(i))
		client.Token, client.Identity.User.UID = "", client.Identity.User.UID+i/maxPrincipalsPerUser
		conns = append(conns, attach(t, r, client))
	}
	extra, stranger := newClient("extra"), newClient("extra")
	stranger.Identity.User.UID += maxPrincipals
	_, err := r.Attach(stranger, nil)
	expect.Mentions(t, err, "the service has 256")

	startProcess(t, conns[0])
	conns[0].Detach()
	_, err = r.Attach(extra, nil)
	expect.Mentions(t, err, "this user has 16")
	conns[1].Detach()
	attach(t, r, extra)
	expect.Equal(t, "the sessions of the one that was kept", conns[0].entry.principal.Counts().Sessions, 1)
}

func TestWhatALangBotThatIsGoneKeeps(t *testing.T) {
	r := newRegistry(t)
	attached := attach(t, r, newClient("i"))
	attached.Detach()
	expect.Equal(t, "the port of one that runs nothing is free", isFree(attached.Port), true)

	r.portTimeout = time.Hour
	attached = attach(t, r, newClient("i"))
	startProcess(t, attached)
	attached.Detach()
	expect.Equal(t, "the port of one with a process is free", isFree(attached.Port), false)

	r.portTimeout = 0
	moved := attach(t, r, newClient("i"))
	expect.Equal(t, "the earlier port is free", isFree(attached.Port) || moved.Port == attached.Port, true)
	moved.Detach()
	expect.Eventually(t, "the port is free", func() bool { return isFree(moved.Port) })
	expect.Equal(t, "its processes", attached.entry.principal.Counts().Running, 1)

	r.sessionTimeout = 0
	attach(t, r, newClient("i")).Detach()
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
	client.RelayPort = attach(t, r, newClient("other")).Port
	second := attach(t, r, client)
	expect.NoError(t, second.holdPort())
	expect.Mentions(t, first.holdPort(), "a later bridge")
}

func TestWhatABridgeCannotAskFor(t *testing.T) {
	r := newRegistry(t)
	for says, change := range map[string]func(*Client){
		"absolute path": func(c *Client) { c.Identity.Workdir = "bot" },
		"is not set":    func(c *Client) { c.Instance = "" },
		"must match":    func(c *Client) { c.Instance = "a\nb" },
		"32 characters": func(c *Client) { c.Token = "short" },
		"together":      func(c *Client) { c.Identity.Env = []string{"PATH=" + strings.Repeat("x", maxEnv)} },
	} {
		client := newClient("i")
		change(&client)
		_, err := r.Attach(client, nil)
		expect.Mentions(t, err, says)
	}
	other := newClient("i")
	other.RelayPort = attach(t, r, other).Port
	other.Identity.User.UID++
	expect.Mentions(t, attach(t, r, other).PortErr, "another user's")
}
