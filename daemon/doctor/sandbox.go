package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"langbox/box"
	"langbox/daemon"
	"langbox/internal/gateway/netpolicy"
)

const unboundedRoot = "the writable root of a container (read_only_rootfs: false) has no size limit of its own"

var errScratchTooLarge = errors.New("storage.scratch_mb is above storage.max_image_mb")

func (r *Report) examineCeiling(use box.CeilingUse) {
	figures := fmt.Sprintf("sandboxes use %d of %d MB and %d of %d PIDs; the machine has %d MB available",
		use.Memory>>20, use.MaxMemory>>20, use.PIDs, use.MaxPIDs, use.FreeMemory>>20)
	switch {
	case use.MaxMemory == 0 || use.MaxPIDs == 0:
		r.add("ceiling", Warning, "in force for all sandboxes together: memory %t, PIDs %t; see the finding `limits`",
			use.MaxMemory > 0, use.MaxPIDs > 0)
	case use.Short != "":
		r.add("ceiling", Warning, "%s: %s", use.Short.Shortage(), figures)
	default:
		r.add("ceiling", OK, "%s", figures)
	}
}

// examineStorage checks the state directory, and the working directory, which users are told to make LangBot's.
func (r *Report) examineStorage(d *daemon.Daemon) {
	here, _ := os.Getwd()
	switch method, err := d.Storage.Method(here); {
	case err != nil:
		r.add("quota", Info, "workspace_quota_mb cannot be enforced by the kernel under %q, "+
			"and managed mode cannot be ready: %v", here, err)
	case method == box.ByProject:
		r.add("quota", OK, "workspace_quota_mb is enforced by project quotas under %q", here)
	default:
		r.add("quota", OK, "workspace_quota_mb is enforced by disk images under %q", here)
	}

	if space, err := d.Operator.Reserve.Measure(d.State.Root); err == nil && space.Spare() < 0 {
		r.add("disk", Warning, "%v; commands that write much are stopped, and caches take nothing new",
			space.Refusal(d.State.Root))
	} else if err == nil {
		r.add("disk", OK, "%d MB are free for the state directory, and %d MB of them stay free",
			space.Free>>20, space.Reserved>>20)
	}

	limit := d.Settings.Storage.ScratchMB
	switch method, err := d.Storage.ScratchMethod(); {
	case limit == 0:
		r.add("scratch", Warning,
			"one sandbox can take all spare disk space through /tmp and HOME: set storage.scratch_mb above 0")
	case err != nil || method == box.ByImage && limit > d.Settings.Storage.MaxImageMB:
		r.add("scratch", Info, "/tmp and HOME are in memory, and hold half of a session's memory_mb: %v",
			cmp.Or(err, errScratchTooLarge))
		r.add("container_root", Info, "%s", unboundedRoot)
	case d.Settings.Containerd.Snapshotter != "overlayfs":
		r.add("container_root", Info, "%s: use the snapshotter overlayfs", unboundedRoot)
		fallthrough
	default:
		r.add("scratch", OK, "/tmp and HOME hold %d MB, on disk", limit)
	}
}

// examineJail runs its checks in a jail, because a container would need an image.
func (r *Report) examineJail(ctx context.Context, d *daemon.Daemon) {
	choice := d.Choose(ctx, box.Nsjail)
	if choice.Err != nil {
		return
	}

	const listMissing = `for p in python3 npx uvx; do command -v $p >/dev/null || printf '%s ' $p; done`
	const notFound = "not found in a jail: %s. Install under /usr, or add the directory to jail.read_only_paths"
	switch missing, err := runInJail(ctx, d, box.NetworkOff, listMissing); {
	case err != nil:
		r.add("programs", Warning, "%v", err)
	case missing == "":
		r.add("programs", OK, "python3, npx and uvx are available in a jail")
	case strings.HasPrefix(missing, "python3"): // LangBot's file tools and attachments need python3.
		r.add("programs", Warning, notFound, missing)
	default:
		r.add("programs", Info, notFound, missing)
	}

	if jail, ok := choice.Backend.(interface{ MissingPaths() ([]string, error) }); ok {
		if paths, err := jail.MissingPaths(); err != nil {
			r.add("links", Warning, "%v", err)
		} else if len(paths) > 0 {
			r.add("links", Info, "some programs link to paths that a jail does not see: %s. If a sandbox needs such "+
				"a program, and the path holds no secret, add the path to jail.read_only_paths", strings.Join(paths, ", "))
		}
	}

	switch d.Operator.Network.Mode {
	case netpolicy.ModeOff:
		r.add("network", Info, "network.mode is off, so sessions that ask for the network are refused")
	case netpolicy.ModeHost:
		r.add("network", Warning, "network.mode is host, so sandboxes can reach this machine's own ports")
	default:
		if _, err := runInJail(ctx, d, box.NetworkOn, ":"); err != nil {
			r.add("network", Warning, "`network: on` does not work: %v", err)
		} else {
			r.add("network", OK, "`network: on` is filtered")
		}
	}
}

func runInJail(ctx context.Context, d *daemon.Daemon, network box.Network, script string) (string, error) {
	var out strings.Builder
	request := &box.Request{Spec: box.DefaultSpec(), Timeout: time.Minute, Stdout: &out, Stderr: io.Discard}
	request.Script, request.Spec.Backend, request.Spec.Network = script, box.Nsjail, network
	result, err := d.RunOnce(ctx, "/", nil, request)
	if err != nil {
		return "", err
	}
	if result.TimedOut {
		return "", errors.New("a command timed out")
	}
	return strings.TrimSpace(out.String()), nil
}
