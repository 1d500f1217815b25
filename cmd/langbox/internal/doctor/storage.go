package doctor

import (
	"cmp"
	"errors"
	"os"

	"langbox/box"
	"langbox/daemon/configfile"
	"langbox/runtime"
)

const unboundedRoot = "the writable root of a container (read_only_rootfs: false) has no size limit of its own"

var errScratchTooLarge = errors.New("storage.scratch_mb is above storage.max_image_mb")

// examineStorage checks the state directory and the working directory. Users are told to run doctor in LangBot's directory.
func examineStorage(r *runtime.Runtime, operator *configfile.Operator, report *Report) {
	here, _ := os.Getwd()
	switch method, err := r.Storage.Method(here); {
	case err != nil:
		report.add("quota", Info, "workspace_quota_mb cannot be enforced by the kernel under %q, and managed mode cannot be ready: %v", here, err)
	case method == box.ByProject:
		report.add("quota", OK, "workspace_quota_mb is enforced by project quotas under %q", here)
	default:
		report.add("quota", OK, "workspace_quota_mb is enforced by disk images under %q", here)
	}

	if space, err := operator.Reserve.Measure(r.State.Root); err == nil && space.Spare() < 0 {
		report.add("disk", Warning, "%v; commands that write much are stopped, and caches take nothing new", space.Refusal(r.State.Root))
	} else if err == nil {
		report.add("disk", OK, "%d MB are free for the state directory, and %d MB of them stay free", space.Free>>20, space.Reserved>>20)
	}

	limit := operator.Storage.ScratchMB
	switch method, err := r.Storage.ScratchMethod(); {
	case limit == 0:
		report.add("scratch", Warning, "one sandbox can take all spare disk space through /tmp and HOME: set storage.scratch_mb above 0")
	case err != nil || method == box.ByImage && limit > operator.Storage.MaxImageMB:
		report.add("scratch", Info, "/tmp and HOME are in memory, and hold half of a session's memory_mb: %v", cmp.Or(err, errScratchTooLarge))
		report.add("container_root", Info, "%s", unboundedRoot)
	case operator.Containerd.Snapshotter != "overlayfs":
		report.add("container_root", Info, "%s: use the snapshotter overlayfs", unboundedRoot)
		fallthrough
	default:
		report.add("scratch", OK, "/tmp and HOME hold %d MB, on disk", limit)
	}
}
