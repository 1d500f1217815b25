package runtime

import (
	"context"
	"io"
	"path/filepath"
	"time"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/runtime/files/artifacts"
	"langbox/runtime/session"
)

// HasArtifact reports whether the workspace's cache holds a tree. The tree then counts as used.
func (w *Workspace) HasArtifact(digest box.Digest) bool {
	tree := w.principal.artifacts.Pin(artifacts.Key{Tenant: w.namespace, Digest: digest})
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
	ctx, cancel := w.bind(ctx)
	defer cancel()
	tree, err := w.cacheArtifact(ctx, m, source)
	if err == nil {
		tree.Unpin()
	}
	return err
}

func (w *Workspace) cacheArtifact(
	ctx context.Context, m *artifacts.Manifest, source artifacts.Source,
) (*artifacts.Tree, error) {
	c := w.principal.Config().Limits
	// With a TTL of 0, a prepared tree would be gone before the exec that needs it.
	ttl := time.Duration(max(c.ArtifactTTLSec, 1)) * time.Second
	limits := artifacts.Limits{Bytes: int64(c.MaxArtifactBytes), TTL: ttl}
	return w.principal.artifacts.Add(ctx, w.namespace, m, source, limits)
}

func (w *Workspace) addArtifacts(ctx context.Context, lease *session.Lease, wanted []box.Artifact) error {
	if len(wanted) == 0 {
		return nil
	}
	ctx, cancel := lease.Bind(ctx)
	defer cancel()
	for _, a := range wanted {
		pin := func() (*artifacts.Tree, error) { return w.pinArtifact(ctx, a) }
		if err := lease.Sandbox().AddArtifact(ctx, a.Digest, pin); err != nil {
			return err
		}
	}
	return nil
}

// pinArtifact returns a tree from the cache, and first copies it there from the host if it has to.
func (w *Workspace) pinArtifact(ctx context.Context, a box.Artifact) (*artifacts.Tree, error) {
	if tree := w.principal.artifacts.Pin(artifacts.Key{Tenant: w.namespace, Digest: a.Digest}); tree != nil {
		return tree, nil
	}
	if a.HostPath == "" {
		return nil, box.ErrNotPrepared.Errorf("the artifact %s has not been prepared", a.Digest)
	}
	host := w.principal.host(w.principal.Config())
	text, err := host.ReadFile(filepath.Dir(a.ManifestPath), filepath.Base(a.ManifestPath), artifacts.MaxManifest+1)
	if err != nil {
		return nil, hostfs.Errorf("extra_mounts: manifest_path: %w", err)
	}
	m, err := artifacts.ParseManifest(text, a.Digest)
	if err != nil {
		return nil, err
	}
	root, _, err := host.OpenRoot(a.HostPath, false)
	if err != nil {
		return nil, hostfs.Errorf("extra_mounts: host_path %w", err)
	}
	defer root.Close()
	return w.cacheArtifact(ctx, m, func(name string) (file io.ReadCloser, err error) {
		err = hostfs.As(host.User, func() error {
			file, err = hostfs.OpenRegular(root, name)
			return err
		})
		return file, err
	})
}
