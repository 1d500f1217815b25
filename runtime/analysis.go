package runtime

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/runtime/files"
	"langbox/runtime/session"
)

// Bounds on an analysis. What is not reached within them counts as an error of its place.
const (
	analysisTimeout    = 45 * time.Second
	analysisEntries    = 1_000_000
	concurrentAnalyses = 4
)

// A Place is a directory in which a workspace's data uses storage.
type Place struct {
	Key, Path string
	Parent    string // the key of the place that it lies in, if any
	InSandbox bool   // it is the sum over all sessions
	files.Usage
}

func (p *Place) add(u files.Usage) {
	p.Exists, p.Bytes, p.Files, p.Errors = p.Exists || u.Exists, p.Bytes+u.Bytes, p.Files+u.Files, p.Errors+u.Errors
}

// AnalyseStorage measures the workspace's directories on the host, and those inside its sessions.
func (w *Workspace) AnalyseStorage(ctx context.Context) []*Place {
	ctx, cancel := context.WithTimeout(ctx, analysisTimeout)
	defer cancel()
	var places []*Place
	if c := w.principal.Config(); !c.NetworkMode {
		tenant := w.tenant(c).Dir(c.DefaultWorkspace)
		places = []*Place{w.measureHost(ctx, "workspace", tenant, ".")}
		for _, detail := range [][2]string{{"mcp", ".mcp"}, {"inbox", "inbox"}, {"outbox", "outbox"}} {
			place := w.measureHost(ctx, detail[0], tenant, detail[1])
			place.Path, place.Parent = tenant+"/"+detail[1], "workspace"
			places = append(places, place)
		}
		if skills := w.measureHost(ctx, "skills", w.tenant(c).Dir(c.SkillsRoot), "."); skills.Exists {
			places = append(places, skills)
		}
	}
	return append(places, w.analyseSessions(ctx)...)
}

func (w *Workspace) measureHost(ctx context.Context, key, dir, name string) *Place {
	place, host := &Place{Key: key, Path: dir}, w.principal.host(w.principal.Config())
	root, _, err := host.OpenRoot(dir, false)
	if err != nil {
		return place
	}
	defer root.Close()
	_ = hostfs.As(host.User, func() error { // OpenRoot has just acted as this user
		place.Usage = files.Measure(ctx, root, name, analysisEntries)
		return nil
	})
	return place
}

func (w *Workspace) analyseSessions(ctx context.Context) (places []*Place) {
	sessions := w.Sessions()
	if len(sessions) == 0 {
		return nil
	}
	workspaces := &Place{Key: "session_workspaces", Path: box.WorkspacePath, InSandbox: true}
	projects := &Place{Key: "managed_process_workspaces", Path: box.WorkspacePath + "/.mcp", InSandbox: true}
	projects.Parent = workspaces.Key
	caches := &Place{Key: "session_caches", Path: "~/.cache", InSandbox: true}
	temp := &Place{Key: "session_temp", Path: "/tmp", InSandbox: true}

	var mu sync.Mutex
	var group errgroup.Group
	group.SetLimit(concurrentAnalyses)
	for i, info := range sessions {
		own := workspaces
		if w.principal.Config().NetworkMode {
			own = &Place{Key: fmt.Sprint("workspace-", i+1), Path: info.Folder}
			places = append(places, own)
		}
		group.Go(func() error {
			lease, err := w.acquireExisting(SessionRef{ID: info.ID})
			if err != nil {
				return nil //nolint:nilerr // the session has ended, and uses no storage
			}
			defer lease.Release(false)
			found := analyse(ctx, lease)
			mu.Lock()
			defer mu.Unlock()
			own.add(found.workspace)
			if own == workspaces {
				projects.add(found.projects)
			}
			caches.add(found.cache)
			temp.add(found.temp)
			return nil
		})
	}
	_ = group.Wait()
	return append(places, workspaces, projects, caches, temp)
}

type sessionUsage struct{ workspace, projects, cache, temp files.Usage }

// measureScript prints "exists kilobytes files" for two directories that only the sandbox may be able to see.
const measureScript = `for d in "$HOME/.cache" "${TMPDIR:-/tmp}"; do
	[ -d "$d" ] && [ ! -h "$d" ] || { echo false 0 0; continue; }
	set -- $(du -skx "$d"); echo true "$1" $(find "$d" -xdev ! -type d | wc -l)
done`

func analyse(ctx context.Context, lease *session.Lease) (found sessionUsage) {
	ctx, cancel := lease.Bind(ctx)
	defer cancel()
	if !lease.Spec.HasHostWorkspace() {
		if lease.Sandbox().InWorkspace(func(root *os.Root) error {
			found.workspace = files.Measure(ctx, root, ".", analysisEntries)
			found.projects = files.Measure(ctx, root, ".mcp", analysisEntries)
			return nil
		}) != nil {
			found.workspace.Errors++
		}
	}
	var output session.Capture
	cmd := &box.Request{Timeout: analysisTimeout / 4, Stdout: &output, Stderr: io.Discard}
	cmd.Script, cmd.Dir = measureScript, "/"
	_, _ = session.Execute(ctx, lease.Sandbox().Inner, cmd) // a failure shows as missing output
	lines := strings.NewReader(output.String())
	for _, u := range []*files.Usage{&found.cache, &found.temp} {
		var kilobytes, files uint32
		if _, err := fmt.Fscanln(lines, &u.Exists, &kilobytes, &files); err != nil {
			u.Errors++
		}
		u.Bytes, u.Files = int64(kilobytes)<<10, int(files)
	}
	return found
}
