package statedir

import (
	"context"

	"langbox/internal/hostfs"
)

// Remove removes a tree that sandboxed code has written and no longer runs in.
// Unlike [os.RemoveAll], it copes with folders of mode 0 and with any depth.
func Remove(dir string) error { return hostfs.Remove(context.Background(), nil, dir) }
