package runtime

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"time"

	"langbox/box"
	"langbox/internal/config"
	"langbox/internal/hostfs"
	"langbox/runtime/artifacts"
)

func (p *Principal) artifactLimits() artifacts.Limits {
	limits := p.Config().Limits
	// With no time at all, a prepared tree would be gone before the exec that it is for.
	return artifacts.Limits{Bytes: int64(limits.MaxArtifactBytes), TTL: time.Duration(max(limits.ArtifactTTLSec, 1)) * time.Second}
}

// HasArtifact reports whether the workspace's cache holds a tree, which then counts as used.
func (w *Workspace) HasArtifact(digest box.Digest) bool {
	tree := w.principal.artifacts.Pin(artifacts.Key{Tenant: w.scope.Namespace(), Digest: digest})
	if tree != nil {
		tree.Unpin()
	}
	return tree != nil
}

// PrepareArtifact puts the tree in a zip into the workspace's cache.
func (w *Workspace) PrepareArtifact(ctx context.Context, m *artifacts.Manifest, archive *io.SectionReader) error {
	source, err := artifacts.Zip(archive, m)
	if err != nil {
		return err
	}
	ctx, cancel := bind(ctx, w.ctx)
	defer cancel()
	tree, err := w.principal.artifacts.Add(ctx, w.scope.Namespace(), m, source, w.principal.artifactLimits())
	if err == nil {
		tree.Unpin()
	}
	return err
}

// addArtifacts makes the trees appear in a held session. They stay until it ends.
func (s *session) addArtifacts(ctx context.Context, wanted []box.Artifact) error {
	if len(wanted) == 0 {
		return nil
	}
	s.adding.Lock()
	defer s.adding.Unlock()
	dir := filepath.Join(s.dir, box.ArtifactsDir)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	for _, a := range wanted {
		target := filepath.Join(dir, a.Digest.Hex())
		if _, err := os.Lstat(target); err == nil {
			continue
		}
		tree, err := s.workspace.pinArtifact(ctx, a)
		if err != nil {
			return err
		}
		if err := tree.LinkTo(ctx, target, filepath.Join(s.dir, "next-artifact")); err != nil {
			tree.Unpin()
			return err
		}
		s.pinned = append(s.pinned, tree)
	}
	return nil
}

func (w *Workspace) pinArtifact(ctx context.Context, a box.Artifact) (*artifacts.Tree, error) {
	p, tenant := w.principal, w.scope.Namespace()
	if tree := p.artifacts.Pin(artifacts.Key{Tenant: tenant, Digest: a.Digest}); tree != nil {
		return tree, nil
	}
	if a.HostPath == "" {
		return nil, box.ErrNotPrepared.Errorf("the artifact %s has not been prepared", a.Digest)
	}
	c := p.Config()
	host := p.host(c)
	m, err := w.readManifest(c, a)
	if err != nil {
		return nil, err
	}
	root, resolved, err := host.OpenRoot(a.HostPath, false)
	if err != nil {
		return nil, box.ErrInvalid.Errorf("extra_mounts: host_path %w", err)
	}
	defer root.Close()
	if err := w.checkLent(c, resolved); err != nil { // again, now that it is pinned
		return nil, err
	}
	return p.artifacts.Add(ctx, tenant, m, func(name string) (file io.ReadCloser, err error) {
		err = hostfs.As(host.User, func() error {
			file, err = hostfs.OpenRegular(root, name)
			return err
		})
		return file, err
	}, p.artifactLimits())
}

func (w *Workspace) readManifest(c *config.Box, a box.Artifact) (*artifacts.Manifest, error) {
	host, name := w.principal.host(c), filepath.Base(a.ManifestPath)
	dir, err := host.Open(filepath.Dir(a.ManifestPath), false)
	if err != nil {
		return nil, box.ErrInvalid.Errorf("extra_mounts: manifest_path: %w", err)
	}
	defer dir.Close()
	if err := w.checkLent(c, filepath.Join(dir.Name(), name)); err != nil {
		return nil, err
	}
	text, err := host.ReadFile(dir, name, artifacts.MaxManifest+1)
	if err != nil {
		return nil, box.ErrInvalid.Errorf("extra_mounts: manifest_path: %w", err)
	}
	return artifacts.ParseManifest(text, a.Digest)
}
