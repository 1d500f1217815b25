//go:build linux

package containerd

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/mount"

	"langbox/internal/statedir"
	"langbox/oci"
)

// overlayfs is the snapshotter whose layers can lie below a directory of ours.
const overlayfs = "overlayfs"

// boundedRoot returns a copy of the snapshot's overlay that writes to the scratch space, or nothing if the root is not
// to be there. containerd mounts the copy over the snapshot, whose own upper directory then stays empty.
func (k *container) boundedRoot(snapshot []mount.Mount) ([]mount.Mount, error) {
	if k.shape.ReadOnlyRoot || !k.Traits().RootInScratch(k.shape.Scratch) {
		return nil, nil
	}
	if len(snapshot) != 1 || snapshot[0].Type != "overlay" {
		return nil, fmt.Errorf("the snapshotter %s returned no overlay", overlayfs)
	}
	upper, work := filepath.Join(k.shape.ScratchDir(), oci.RootDir), filepath.Join(k.shape.ScratchDir(), "work")
	if err := statedir.Mkdir(upper, 0o755, &k.shape.Owner); err != nil {
		return nil, err
	}
	root := snapshot[0]
	root.Options = slices.DeleteFunc(slices.Clone(root.Options), func(option string) bool {
		return strings.HasPrefix(option, "upperdir=") || strings.HasPrefix(option, "workdir=") || option == "volatile"
	})
	root.Options = append(root.Options, "upperdir="+upper, "workdir="+work, "volatile")
	return []mount.Mount{root}, os.Mkdir(work, 0o700)
}
