//go:build linux

package kubernetes

import (
	"errors"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"langbox/box"
	"langbox/oci"
)

// PrepareCommand is the command of langbox that runs [Prepare].
const PrepareCommand = "prepare-pod"

// Prepare is the work of a pod's init container, apart from bringing the agent. Each name is a file to create
// among the copies, or a directory if it ends in a slash. The kubelet would create only directories, as root.
func Prepare(names []string) error {
	var errs []error
	write := func(name, content string, mode os.FileMode) {
		errs = append(errs, os.MkdirAll(path.Dir(name), 0o755))
		if !strings.HasSuffix(name, "/") {
			errs = append(errs, os.WriteFile(name, []byte(content), mode))
		}
	}
	for name, content := range oci.PodFiles(os.Getuid()) {
		write(name, content, 0o755)
	}
	for _, name := range names {
		write(oci.CopiesPath+"/"+name, "", 0o644)
	}
	return errors.Join(errs...)
}

// namesToPrepare lists the copy of each mount, and its mount point if that lies in another copy.
func namesToPrepare(points []box.MountPoint) (names []string) {
	for i, point := range points {
		suffix := ""
		if point.IsDir {
			suffix = "/"
		}
		names = append(names, strconv.Itoa(i)+suffix)
		for j, parent := range slices.Backward(points[:i]) {
			if box.Within(point.Target, parent.Target) {
				names = append(names, strconv.Itoa(j)+strings.TrimPrefix(point.Target, parent.Target)+suffix)
				break
			}
		}
	}
	return names
}
