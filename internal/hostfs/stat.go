package hostfs

import "golang.org/x/sys/unix"

// Stat returns the status of a client's path, or the zero value if that is missing or leads through a link that is not trusted.
// It is called for every mount of every command, so it resolves a path only if that has a link.
func (h *Host) Stat(name string) (stat unix.Stat_t) {
	if hasLink := statWithoutLinks(name, &stat); !hasLink {
		return stat
	}
	if resolved, err := h.Resolve(name); err == nil {
		_ = unix.Lstat(resolved, &stat)
	}
	return stat
}
