// Package e2b is the backend whose sandboxes are virtual machines of E2B's
// cloud or of a self-hosted cluster, driven over plain HTTP.
//
// langbox installs nothing in the sandbox. envd, E2B's daemon there, runs shell scripts
// that start commands and copy mounts. Nothing that a sandbox returns is trusted.
package e2b

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"langbox/remote/internal/rest"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/internal/statedir"
	"langbox/remote"
)

// These metadata keys identify our sandboxes among the sandboxes of a team.
const (
	ownerLabel   = "langbox.owner"
	runLabel     = "langbox.run"
	sandboxLabel = "langbox.sandbox"
)

const (
	probeTimeout = 6 * time.Second // LangBot waits eight seconds.
	probeTTL     = time.Minute     // longer than the runtime's, because a tool look-up should not wait for the internet
)

// A Backend creates the sandboxes of one account.
type Backend struct {
	// Filtered says that the operator has rules for `network: on`. E2B cannot apply them, so that is refused.
	Filtered bool

	// AllowNoToken accepts a sandbox whose envd has no access token, as on CubeSandbox.
	AllowNoToken bool

	// Reserve is what the files that come back must leave free on the host.
	Reserve disk.Reserve

	site    box.Site
	control *control
	state   *statedir.Run
	owner   string
	log     *slog.Logger

	lifetime  time.Duration // a sandbox's time to live after each renewal
	syncEvery time.Duration // while a managed process runs

	probed atomic.Pointer[time.Time] // when the service last accepted the key
}

// New returns the backend for a site. It makes no request.
func New(site box.Site, state *statedir.Run, log *slog.Logger) *Backend {
	// The host name keeps a copy of the state directory on another machine from killing this machine's sandboxes.
	hostname, _ := os.Hostname()
	owner := sha256.Sum256([]byte(state.StateID + hostname))
	api := rest.Endpoint{
		Client: newClient(), Base: site.APIURL, Header: http.Header{"X-Api-Key": {site.APIKey}}, Secret: site.APIKey,
	}
	return &Backend{
		site: site, state: state, owner: fmt.Sprintf("%x", owner[:12]), log: log.With("engine", box.E2B),
		control: &control{endpoint{api}}, lifetime: 5 * time.Minute, syncEvery: remote.SyncInterval,
	}
}

// Traits implements [box.Backend].
func (b *Backend) Traits() box.Traits {
	return box.Traits{Family: box.E2B, Engine: string(box.E2B), Isolated: true, Remote: true}
}

// Open implements [box.Backend].
func (*Backend) Open(context.Context, *box.Shape, map[string]box.Limits) (box.Sandbox, map[string]box.Process, error) {
	return nil, nil, errors.ErrUnsupported
}

// Probe checks the key by listing our sandboxes, and kills the sandboxes of crashed runs.
func (b *Backend) Probe(ctx context.Context) (box.Abilities, error) {
	abilities := box.Abilities{Cgroups: "E2B takes CPU and memory from the template, and has no limit on PIDs"}
	last := b.probed.Load()
	if last != nil && time.Since(*last) < probeTTL {
		return abilities, nil
	}

	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	ours, err := b.control.list(ctx, ownerLabel, b.owner)
	// A temporary error does not disable a backend that has worked, because LangBot would hide its tools.
	if err != nil && (last == nil || !isTemporary(err)) {
		return box.Abilities{}, explain(err)
	}
	b.probed.Store(new(time.Now()))

	for _, found := range ours {
		if run := found.Metadata[runLabel]; isName(run) && b.state.Abandoned(run) {
			err := b.control.kill(ctx, found.ID)
			b.log.Info("killing a sandbox of a crashed run", "e2b_sandbox", rest.Printable(found.ID), "error", err)
		}
	}
	return abilities, nil
}

// isName reports whether id is safe to use in a host name, a header or a path.
func isName(id string) bool {
	return id != "" && len(id) <= 64 && strings.Trim(id, "abcdefghijklmnopqrstuvwxyz0123456789-") == ""
}

// CheckTemplate implements [box.TemplateChecker].
func (b *Backend) CheckTemplate(ctx context.Context) error {
	created, err := b.launch(ctx, &box.Shape{ID: rand.Text()})
	if err != nil {
		return err
	}
	return explain(b.control.kill(context.WithoutCancel(ctx), created.ID))
}

func (b *Backend) launch(ctx context.Context, shape *box.Shape) (instance, error) {
	request := &createRequest{
		Template: b.site.Template, Timeout: int(b.lifetime.Seconds()), Secure: true,
		Internet: shape.Network == box.NetworkOn,
		Metadata: map[string]string{ownerLabel: b.owner, runLabel: b.state.ID, sandboxLabel: b.state.ID + "-" + shape.ID},
	}
	if shape.Image != box.DefaultImage {
		request.Template = cmp.Or(shape.Image, request.Template)
	}
	return b.control.create(ctx, request)
}

// Prepare implements [box.Backend].
func (b *Backend) Prepare(ctx context.Context, shape *box.Shape) (box.Sandbox, error) {
	if b.Filtered && shape.Network == box.NetworkOn {
		return nil, box.ErrInvalid.Errorf("network must be off: " +
			"the operator's network.allow and network.deny cannot be enforced on E2B")
	}
	m, err := b.newMachine(ctx, shape)
	if err != nil {
		return nil, err
	}
	return remote.New(m, shape, remote.Options{Reserve: b.Reserve, Interval: b.syncEvery}, m.log), nil
}

func (b *Backend) newMachine(ctx context.Context, shape *box.Shape) (*machine, error) {
	created, err := b.launch(ctx, shape)
	if err != nil {
		return nil, err
	}
	m := &machine{id: created.ID, control: b.control, lifetime: b.lifetime}
	m.log = b.log.With("e2b_sandbox", rest.Printable(m.id))
	m.ctx, m.end = context.WithCancelCause(context.Background())
	m.work.Go(m.keepAlive)

	if m.envd, err = b.envdOf(created); err == nil {
		err = m.prepare(ctx)
	}
	if err != nil {
		undo, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
		defer cancel()
		return nil, errors.Join(err, m.Destroy(undo))
	}
	return m, nil
}

func (b *Backend) envdOf(created instance) (envd, error) {
	domain := cmp.Or(created.Domain, b.site.Domain)
	switch {
	case !isName(created.ID) || strings.ContainsAny(domain, "/@?#"):
		return envd{}, errors.New("the control plane returned an invalid sandbox ID or domain")
	case created.Token == "" && !b.AllowNoToken:
		return envd{}, box.ErrUnavailable.Errorf("the sandbox has no access token, " +
			"so anyone who knows its ID might use it: for a cluster that sends none, such as CubeSandbox, " +
			"set e2b.allow_no_token: true in the operator's file")
	case b.site.SandboxURL == "" && domain == "":
		return envd{}, box.ErrUnavailable.Errorf("the control plane returned no domain for its sandboxes: " +
			"set box.e2b.sandbox_url or E2B_DOMAIN")
	}

	e := rest.Endpoint{Client: b.control.Client, Secret: cmp.Or(created.Token, created.Traffic)}
	e.Base = cmp.Or(b.site.SandboxURL, "https://"+envdPort+"-"+created.ID+"."+domain)
	e.Header = http.Header{"E2b-Sandbox-Id": {created.ID}, "E2b-Sandbox-Port": {envdPort}}
	e.Header.Set("Connect-Protocol-Version", "1")
	if created.Token != "" {
		e.Header.Set("X-Access-Token", created.Token)
	} else if created.Traffic != "" { // CubeSandbox's proxy requires this token on every port, including envd's.
		e.Header.Set("E2b-Traffic-Access-Token", created.Traffic)
	}
	return envd{endpoint{e}}, nil
}

// Close closes the idle connections.
func (b *Backend) Close(context.Context) error {
	b.control.Client.CloseIdleConnections()
	return nil
}
