//go:build linux

package e2b

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"langbox/box"
	"langbox/box/boxtest"
	"langbox/internal/expect"
	"langbox/remote/e2btest"
)

var rateLimited = http.Header{"Retry-After": {"1"}}

func TestConformance(t *testing.T) {
	f := newFixture(t)
	abilities, err := f.backend.Probe(t.Context())
	expect.NoError(t, err)
	expect.Equal(t, "abilities", abilities, box.Abilities{Cgroups: abilities.Cgroups})
	boxtest.Run(t, boxtest.Subject{Backend: f.backend, Owner: box.User{UID: 54321, GID: 54321}, Image: box.DefaultImage,
		Dir: t.TempDir()})
	expect.Equal(t, "sandboxes left", len(f.Sandboxes()), 0)
}

// TestHostedService costs money: it starts some twenty sandboxes, one after another.
func TestHostedService(t *testing.T) {
	key := os.Getenv("LANGBOX_TEST_E2B_KEY")
	if key == "" {
		t.Skip("LANGBOX_TEST_E2B_KEY is not set")
	}
	site := box.Site{Account: box.Account{APIKey: key, APIURL: "https://api.e2b.app", Template: "base"}, Domain: "e2b.app"}
	boxtest.Run(t, boxtest.Subject{Backend: newBackend(t, site, t.TempDir()), Owner: box.CurrentUser(),
		Image: box.DefaultImage, Dir: t.TempDir()})
}

func TestCreateAsksForWhatThePlanSays(t *testing.T) {
	for network, image := range map[box.Network]string{box.NetworkOff: box.DefaultImage, box.NetworkOn: "other"} {
		f := newFixture(t)
		f.shape.Network, f.shape.Image = network, image
		f.prints("pwd -P; echo /workspace /home/user/workspace", "/workspace\n/workspace /home/user/workspace")
		made := f.Sandboxes()[0]
		expect.Equal(t, "secure, internet, public", []bool{made.Secure, made.Internet, made.Network.Public},
			[]bool{true, network == box.NetworkOn, false})
		expect.Equal(t, "template", made.Template, strings.Replace(image, box.DefaultImage, "base", 1))
	}
}

func TestEnvdAddress(t *testing.T) {
	for want, given := range map[string]struct{ sandboxURL, configured, replied, token string }{
		"http://proxy":           {"http://proxy", "a.invalid", "b.invalid", "t"},
		"https://49983-i1.b.inv": {"", "a.invalid", "b.invalid", "t"},
		"https://49983-i1.a.inv": {"", "a.invalid", "", "t"},
		"returned no domain":     {"", "", "", "t"},
		"invalid sandbox ID":     {"", "", "x@y.invalid", "t"},
		"no access token":        {"http://proxy", "", "", ""},
	} {
		b := newBackend(t, box.Site{Account: box.Account{SandboxURL: given.sandboxURL}, Domain: given.configured},
			t.TempDir())
		e, err := b.envdOf(instance{ID: "i1", Domain: given.replied, Token: given.token})
		expect.Mentions(t, fmt.Sprint(e.Base, err), want)
	}
}

func TestRefusalsSayWhy(t *testing.T) {
	f := newFixture(t)
	check := func(change func(*box.Site), class box.Class, text string) {
		t.Helper()
		site := f.Site()
		change(&site)
		err := newBackend(t, site, t.TempDir()).CheckTemplate(t.Context())
		expect.Equal(t, "class", box.ClassOf(err), class)
		if expect.Mentions(t, err, text); strings.Contains(fmt.Sprint(err), site.APIKey) {
			t.Errorf("the key is in %q", err)
		}
	}
	check(func(*box.Site) {}, "", "nil")
	check(func(s *box.Site) { s.APIKey = "e2b_bad" }, box.ErrUnavailable, "does not accept the API key")
	check(func(s *box.Site) { s.Template = "nope" }, box.ErrInvalid, `no usable template "nope"`)
	expect.Equal(t, "sandboxes left", len(f.Sandboxes()), 0)

	elsewhere := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		t.Error("a redirect was followed")
	}))
	defer elsewhere.Close()
	f.Inject(e2btest.Fault{Request: creates, Times: 1, Status: http.StatusTemporaryRedirect,
		Header: http.Header{"Location": {elsewhere.URL}}})
	check(func(*box.Site) {}, box.ErrUnavailable, "redirects")

	f.SetCapacity(0)
	f.TakeRequests()
	check(func(*box.Site) {}, box.ErrCapacity, "team is full")
	expect.Equal(t, "requests", f.TakeRequests(), []string{creates})
}

func TestProbeIsCachedAndSurvivesATemporaryError(t *testing.T) {
	f := newFixture(t)
	for range 3 {
		_, err := f.backend.Probe(t.Context())
		expect.NoError(t, err)
	}
	expect.Equal(t, "requests", len(f.TakeRequests()), 1)
	for status, fails := range map[int]bool{http.StatusServiceUnavailable: false, http.StatusUnauthorized: true} {
		f.backend.probed.Store(new(time.Time))
		f.Inject(e2btest.Fault{Times: 1, Status: status, Header: http.Header{"Retry-After": {"60"}}})
		_, err := f.backend.Probe(t.Context())
		expect.Equal(t, fmt.Sprint("failed after ", status), err != nil, fails)
	}
}

func TestCreateIsRetriedAndNeverDoubled(t *testing.T) {
	for name, fault := range map[string]e2btest.Fault{
		"rate limit":      {Times: 1, Status: http.StatusTooManyRequests, Header: rateLimited},
		"no capacity":     {Times: 2, Status: http.StatusServiceUnavailable},
		"gateway timeout": {Times: 1, Status: http.StatusGatewayTimeout, Heard: true},
		"lost reply":      {Times: 1, Heard: true},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			fault.Request = creates
			f.SetCapacity(1)
			f.Inject(fault)
			f.prints("echo made", "made")
			expect.Equal(t, "faults left and sandboxes", []int{f.Heal(), len(f.Sandboxes())}, []int{0, 1})
		})
	}
}

func TestRetriesKeepToTheDeadline(t *testing.T) {
	f := newFixture(t)
	f.Inject(e2btest.Fault{Times: 9, Status: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {"120"}}})
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	_, err := f.create(ctx)
	expect.Mentions(t, err, "rate limit")
	expect.NoError(t, ctx.Err())
	expect.Equal(t, "requests", f.TakeRequests(), []string{creates})
}

func TestFailedCreateLeavesNothing(t *testing.T) {
	f := newFixture(t)
	f.Inject(e2btest.Fault{Request: uploads, Times: 1, Status: http.StatusInsufficientStorage})
	_, err := f.create(t.Context())
	expect.Mentions(t, err, "copy files to the sandbox", "507")
	expect.Equal(t, "sandboxes left", len(f.Sandboxes()), 0)
}

func TestCommandRunsOnceThroughFaults(t *testing.T) {
	f := newFixture(t)
	f.box()
	for i, fault := range []e2btest.Fault{
		{Status: http.StatusTooManyRequests}, {Status: http.StatusBadGateway}, {},
		{Status: http.StatusBadGateway, Heard: true}, {Heard: true},
	} {
		fault.Request, fault.Times = commands, 1
		f.Inject(fault)
		got := f.run("printf x >> count; exit 7")
		expect.Equal(t, "status, runs and faults left", []int{got.code, len(f.read("count")), f.Heal()}, []int{7, i + 1, 0})
		expect.Equal(t, "told of lost output", strings.Contains(got.stderr, "may be missing"), fault.Heard)
	}
}

func TestDroppedStreamIsReconnected(t *testing.T) {
	f := newFixture(t)
	process := f.start(&box.Command{Script: "cat; exit 5", Stdin: true, Budget: &box.Limits{}})
	lines := bufio.NewReader(process.Stdout())
	for _, line := range []string{"one\n", "two\n", "three\n"} {
		f.Inject(e2btest.Fault{Request: "SendInput", Times: 1, Status: http.StatusTooManyRequests})
		_, err := io.WriteString(process.Stdin(), line)
		expect.NoError(t, err)
		got, _ := lines.ReadString('\n')
		expect.Equal(t, "echo", got, line)
		f.TakeRequests()
		f.Inject(e2btest.Fault{Request: "Connect", Times: 1, Status: http.StatusBadGateway})
		f.DropStreams()
		expect.Eventually(t, "it is attached again", func() bool {
			return slices.ContainsFunc(f.TakeRequests(), func(r string) bool { return strings.Contains(r, scripts) })
		})
	}
	expect.NoError(t, process.Stdin().Close())
	got := f.finish(process)
	expect.Equal(t, "status", got.code, 5)
	expect.Mentions(t, got.stderr, "connection to the sandbox broke")
}

func TestStopNeedsNoReader(t *testing.T) {
	f := newFixture(t)
	process := f.start(&box.Command{Script: "yes"})
	_, err := process.Stdout().Read(make([]byte, 1))
	expect.NoError(t, errors.Join(err, process.Stop(0)))
	if got := f.finish(process); got.code <= 128 {
		t.Errorf("status %d", got.code)
	}
}

func TestCommandThatKillsAllItCan(t *testing.T) {
	f := newFixture(t)
	f.prints("trap '' TERM; kill 0; echo alive", "alive")
	expect.Equal(t, "status", f.run("sleep 0.2; kill -KILL -1 $$").code, 137)
	f.prints("echo alive", "alive")
}

func TestLifetimeIsRenewed(t *testing.T) {
	f := newFixture(t)
	f.backend.lifetime = 3 * time.Second
	f.Inject(e2btest.Fault{Request: "/timeout", Times: 2, Status: http.StatusInternalServerError})
	f.prints("sleep 3.5; echo alive", "alive")
	f.Kill(f.Sandboxes()[0].ID)
	expect.Eventually(t, "a renewal finds it dead", func() bool { return f.sandbox.Err() != nil })
}

func TestOnlyTheControlPlaneDeclaresDeath(t *testing.T) {
	f := newFixture(t)
	f.box()
	f.Inject(e2btest.Fault{Times: 6, Status: http.StatusBadGateway}) // envd and the control plane alike
	f.prints("echo alive", "alive")
	running := f.start(&box.Command{Script: "sleep 300"})
	defer running.Release()
	f.Kill(f.Sandboxes()[0].ID)
	_, err := running.Wait()
	expect.Equal(t, "what Wait gives", err, box.ErrSandboxDead)

	f = newFixture(t)
	f.box()
	f.Kill(f.Sandboxes()[0].ID)
	_, err = f.sandbox.Start(t.Context(), &box.Command{Script: ":", Dir: "/"})
	expect.Equal(t, "dead, and safe to repeat", []bool{f.sandbox.Err() != nil, errors.Is(err, box.ErrSandboxDead)},
		[]bool{true, true})

	f = newFixture(t)
	f.box()
	f.Kill(f.Sandboxes()[0].ID)
	f.Inject(e2btest.Fault{Request: commands, Times: 1})
	_, err = f.sandbox.Start(t.Context(), &box.Command{Script: ":", Dir: "/"})
	expect.Equal(t, "dead, and not safe to repeat", []bool{f.sandbox.Err() != nil, errors.Is(err, box.ErrSandboxDead)},
		[]bool{true, false})
}

func TestOnlyOurOrphansAreKilled(t *testing.T) {
	f := newFixture(t)
	launch := func(b *Backend) string {
		m, err := b.launch(t.Context(), f.shape)
		expect.NoError(t, err)
		return m.ID
	}
	state := t.TempDir()
	crashed, stranger := newBackend(t, f.Site(), state), newBackend(t, f.Site(), t.TempDir())
	spared := []string{launch(newBackend(t, f.Site(), state)), launch(stranger)}
	for range 3 { // more than a page
		launch(crashed)
	}
	expect.NoError(t, errors.Join(crashed.state.Close(nil), stranger.state.Close(nil)))
	_, err := newBackend(t, f.Site(), state).Probe(t.Context())
	expect.NoError(t, err)
	var left []string
	for _, sandbox := range f.Sandboxes() {
		left = append(left, sandbox.ID)
	}
	expect.Equal(t, "sandboxes left", left, spared)
}
