package doctor

import (
	"os"

	"langbox/box"
	"langbox/runtime"
)

// examineStorage looks at the working directory, which is LangBot's if the advice is followed, and at the state folder.
func examineStorage(r *runtime.Runtime, report *Report) {
	here, _ := os.Getwd()
	switch method, err := r.Storage.Method(here); {
	case err != nil:
		report.add("quota", Info, "workspace_quota_mb cannot be enforced by the kernel under %q, and managed mode cannot be ready: %v", here, err)
	case method == box.ByProject:
		report.add("quota", OK, "workspace_quota_mb is enforced by project quotas under %q", here)
	default:
		report.add("quota", OK, "workspace_quota_mb is enforced by images under %q", here)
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
		report.add("scratch", Info, "/tmp and HOME are in memory, and hold half of a session's memory_mb: run langbox as the system service to have them on disk")
	}
	report.add("container_root", Info, "the writable root of a container (read_only_rootfs: false) has no bound: keep containerd's folder on a file system of its own")
}
