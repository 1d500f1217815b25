package doctor

import (
	"os"

	"langbox/box"
	"langbox/runtime"
)

// examineStorage checks the state directory and the working directory. Users are told to run doctor in LangBot's directory.
func examineStorage(r *runtime.Runtime, report *Report) {
	here, _ := os.Getwd()
	switch method, err := r.Storage.Method(here); {
	case err != nil:
		report.add("quota", Info, "workspace_quota_mb cannot be enforced by the kernel under %q, and managed mode cannot be ready: %v", here, err)
	case method == box.ByProject:
		report.add("quota", OK, "workspace_quota_mb is enforced by project quotas under %q", here)
	default:
		report.add("quota", OK, "workspace_quota_mb is enforced by disk images under %q", here)
	}

	limit := r.Operator.Storage.ScratchMB
	switch method, _ := r.Storage.Method(r.State.Root); {
	case limit == 0:
		report.add("scratch", Warning, "a sandbox can fill the disk through /tmp and HOME: set storage.scratch_mb above 0")
	case method == box.ByProject:
		report.add("scratch", OK, "/tmp and HOME hold %d MB, on disk", limit)
	case os.Geteuid() == 0:
		report.add("scratch", OK, "/tmp and HOME hold half of a session's memory_mb; with the network on or a writable root, %d MB in an image if loop devices work", limit)
	default:
		report.add("scratch", Info, "/tmp and HOME are in memory, and hold half of a session's memory_mb: run langbox as the system service to store them on disk")
	}
	report.add("container_root", Info, "the writable root of a container (read_only_rootfs: false) has no size limit: keep containerd's directory on a separate file system")
}
