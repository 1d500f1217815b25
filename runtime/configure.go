package runtime

import (
	"cmp"
	"regexp"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/runtime/config"
)

// Configure replaces top-level keys of the config. On failure nothing changes.
// It succeeds without a usable backend, and disturbs no session unless the policy of managed mode changes.
func (p *Principal) Configure(update config.Sections) error {
	p.configuring.Lock()
	defer p.configuring.Unlock()
	p.mu.Lock()
	sections := p.sections.With(update)
	p.mu.Unlock()
	if err := sections.CheckSize(); err != nil {
		return err
	}
	c, err := p.parse(sections)
	if err != nil {
		return err
	}
	if err := p.makeDefaultWorkspace(c); err != nil {
		return err
	}
	if err := p.setConfig(sections, c); err != nil {
		return err
	}
	p.save()
	p.history.Trim(int(c.Limits.MaxCompletedProcesses))
	return nil
}

func (p *Principal) parse(sections config.Sections) (*config.Box, error) {
	c, err := sections.ParseAt(p.identity.Workdir, box.Getenv(p.identity.Env, "HOME"))
	if err != nil {
		return nil, err
	}
	c.Limits.MaxSessions = min(c.Limits.MaxSessions, p.runtime.Operator.Max.Sessions)
	return c, p.rules().CheckIsolation(c.Backend.Traits())
}

func (p *Principal) makeDefaultWorkspace(c *config.Box) error {
	if c.NetworkMode {
		return nil
	}
	host := p.host(c)
	resolved, err := host.Resolve(c.DefaultWorkspace)
	if err != nil {
		return hostfs.Errorf("local.default_workspace: %w", err)
	}
	if !host.ContainsAny(c.MountRoots, resolved) {
		return box.ErrInvalid.Errorf("local.default_workspace %q is outside local.allowed_mount_roots", c.DefaultWorkspace)
	}
	dir, err := host.Open(resolved, true)
	if err != nil {
		return hostfs.Errorf("local.default_workspace %w", err)
	}
	return dir.Close()
}

func (p *Principal) setConfig(sections config.Sections, c *config.Box) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	old := p.Config()
	switch {
	case c.NetworkMode != old.NetworkMode && len(p.sessions) > 0:
		return box.ErrInvalid.Errorf("file_transfer_mode cannot change while there are sessions")
	case p.inherited:
	case old.InstanceID != "" && cmp.Or(c.InstanceID, old.InstanceID) != old.InstanceID:
		return box.ErrInvalid.Errorf("instance_id is fixed, and differs from the one that the runtime has")
	default:
		c.InstanceID, c.Admission = cmp.Or(old.InstanceID, c.InstanceID), c.Admission.After(old.Admission)
	}
	p.config.Store(c)
	p.sections, p.configErr, p.inherited, p.configured = sections, nil, false, true
	if (c.Admission.Required || old.Admission.Required) && c.Admission.Policy != old.Admission.Policy {
		p.stopAllLocked(box.ErrNotAdmitted.Errorf("the policy of managed mode changed"))
	}
	if c.Admission.Required && !old.Admission.Required {
		for _, w := range p.workspaces {
			w.resetExpiry()
		}
	}
	if p.ctx.Err() == nil {
		p.work.Go(func() { p.warmUp(c) })
	}
	return nil
}

// warmUp does ahead of time what the first request would otherwise wait for.
func (p *Principal) warmUp(c *config.Box) {
	choice := p.Backend(p.ctx)
	if choice.Err != nil && p.ctx.Err() == nil {
		p.runtime.Log.Warn("no backend", "error", choice.Err)
	}
	if c.Admission.Required {
		p.Readiness(p.ctx)
	}
	if fetcher, ok := choice.Backend.(box.ImageStore); ok && choice.Err == nil {
		fetcher.Prefetch(c.Image, p.identity.User)
	}
}

var markerName = regexp.MustCompile(`^\.langbot-box-volume-probe-[0-9a-f]{32}$`)

// ReadMarker returns the file by which LangBot checks that it shares the default workspace with langbox.
func (p *Principal) ReadMarker(name string) ([]byte, error) {
	const maxSize = 1024
	if !markerName.MatchString(name) {
		return nil, box.ErrNotReady.Errorf("marker_name is not the name of a shared-volume probe")
	}
	c := p.Config()
	content, err := p.host(c).ReadFile(c.DefaultWorkspace, name, maxSize+1)
	if err != nil {
		return nil, box.ErrNotReady.Errorf("read the marker in the default workspace: %w", err)
	}
	if len(content) == 0 || len(content) > maxSize {
		return nil, box.ErrNotReady.Errorf("the marker must hold 1 to %d bytes", maxSize)
	}
	return content, nil
}
