package mirror

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strconv"
	"strings"
)

// These limits apply to all the mounts of a sandbox together.
const (
	MaxFileSize  = 256 << 20
	maxTotalSize = 2 << 30
	maxEntries   = 100_000
	maxDepth     = 64
	maxNameBytes = 16 << 20 // of all paths together
	maxPathLen   = 4000
	MaxLines     = 2 * maxEntries // of a sandbox's listing, with those below a directory that is skipped
	maxLineLen   = 32 << 10       // enough for the longest path that find can print
)

// ListDepth is one level more than is copied, so that what lies too deep can be named.
const ListDepth = maxDepth + 1

// A kind is a file type, as the letter that find prints for it.
type kind byte

const (
	regular   kind = 'f'
	directory kind = 'd'
	link      kind = 'l'
	unknown   kind = '?'
)

// A stamp changes whenever its entry does. That of a directory has only the kind, and that of a missing entry is zero.
type stamp struct {
	kind              kind
	mode              uint32
	size              int64
	modified, changed int64 // ns; only the ctime shows `mv` or `cp -p`
}

// A listing is one side's entries. A name is the number of its mount, and then its path there.
type listing struct {
	entries     map[string]stamp
	skipped     map[string]string // the reason, by name
	truncatedAt int               // entries at this depth or deeper may be missing from the listing
	isTruncated bool

	size      int64
	nameBytes int
}

func newListing() *listing {
	return &listing{entries: map[string]stamp{}, skipped: map[string]string{}, truncatedAt: maxDepth + 1}
}

func depthOf(name string) int { return strings.Count(name, "/") }

// add takes entries from the shallowest to the deepest, so that a limit skips
// node_modules and not the result next to it. It reports whether more entries fit.
func (l *listing) add(name string, s stamp) bool {
	if strings.HasPrefix(path.Base(name), temporaryPrefix) {
		return true
	}
	l.nameBytes += len(name)
	switch {
	case len(l.entries)+len(l.skipped) >= maxEntries || l.nameBytes > maxNameBytes:
		const why = "it and all deeper files are beyond the limit of %d entries, or of %d MiB of paths"
		l.skipped[name] = fmt.Sprintf(why, maxEntries, maxNameBytes>>20)
		l.truncatedAt, l.isTruncated = depthOf(name), true
		return false
	case depthOf(name) > maxDepth || len(name) > maxPathLen:
		l.skipped[name] = fmt.Sprintf("its path has more than %d levels or %d bytes", maxDepth, maxPathLen)
	case s.kind == directory:
		l.entries[name] = stamp{kind: directory}
	case s.kind != regular && s.kind != link:
		l.skipped[name] = "it is not a file, a directory or a link"
	case s.size > MaxFileSize:
		l.skipped[name] = fmt.Sprintf("it is larger than %d MiB", MaxFileSize>>20)
	case l.size+s.size > maxTotalSize:
		l.skipped[name] = fmt.Sprintf("the mounts would hold more than %d GiB", maxTotalSize>>30)
	default:
		l.entries[name] = s
		l.size += s.size
	}
	return true
}

// lacks reports whether name is known not to exist, rather than merely unlisted.
func (l *listing) lacks(name string) bool {
	if _, listed := l.entries[name]; listed || depthOf(name) >= l.truncatedAt {
		return false
	}
	for ; name != "."; name = path.Dir(name) {
		if l.skipped[name] != "" {
			return false
		}
	}
	return true
}

// isPartial reports whether name is a listed directory whose own entries may be missing from the listing.
func (l *listing) isPartial(name string) bool {
	return l.isTruncated && l.entries[name].kind == directory && depthOf(name)+1 >= l.truncatedAt
}

// mayHide reports whether name is unlisted, but may exist beyond the end of the listing.
func (l *listing) mayHide(name string) bool {
	for dir := name; dir != "."; dir = path.Dir(dir) {
		if _, listed := l.entries[dir]; listed {
			return dir != name && l.isPartial(dir)
		}
	}
	return false
}

// FindFormat is a line of a listing, for find's -printf: depth, kind, mode, size, both times and the name.
const FindFormat = `%d %y %m %s %T@ %C@ %p\0`

var errBadListing = errors.New("the sandbox's list of files is malformed")

// parseListing parses a sandbox's listing of the mounts that roots names. Every entry that
// it returns has a clean name, and is one of the roots or lies in a listed directory.
func parseListing(r io.Reader, roots []string) (*listing, error) {
	l, lines := newListing(), bufio.NewReaderSize(r, maxLineLen)
	for count := 1; ; count++ {
		line, err := lines.ReadSlice(0)
		if errors.Is(err, io.EOF) && len(line) == 0 {
			break
		}
		if errors.Is(err, io.EOF) || errors.Is(err, bufio.ErrBufferFull) {
			return nil, errBadListing
		}
		if err != nil {
			return nil, err
		}
		name, s, ok := parseLine(string(line[:len(line)-1]))
		if !ok || name != path.Clean(name) || path.Base(name) == ".." {
			return nil, errBadListing
		}
		if count == MaxLines {
			l.truncatedAt, l.isTruncated = depthOf(name), true
			break
		}
		// A parent is missing if it was skipped, or was created while find was running.
		hasParent := l.entries[path.Dir(name)].kind == directory || slices.Contains(roots, name)
		if hasParent && !l.add(name, s) {
			break
		}
	}
	for _, root := range roots {
		if l.lacks(root) {
			return nil, errBadListing // Otherwise all the files of the mount would count as deleted.
		}
	}
	return l, nil
}

func parseLine(line string) (name string, s stamp, ok bool) {
	fields := strings.SplitN(line, " ", 7)
	if len(fields) != 7 || len(fields[1]) != 1 {
		return "", s, false
	}
	mode, badMode := strconv.ParseUint(fields[2], 8, 12)
	size, badSize := strconv.ParseUint(fields[3], 10, 63)
	modified, badModified := parseTime(fields[4])
	changed, badChanged := parseTime(fields[5])
	s = stamp{kind(fields[1][0]), uint32(mode), int64(size), modified, changed}
	return strings.Clone(fields[6]), s, errors.Join(badMode, badSize, badModified, badChanged) == nil
}

func parseTime(text string) (int64, error) {
	whole, fraction, _ := strings.Cut(text, ".")
	seconds, badWhole := strconv.ParseInt(whole, 10, 64)
	nanoseconds, badFraction := strconv.ParseUint((fraction + "000000000")[:9], 10, 32)
	return seconds*1e9 + int64(nanoseconds), errors.Join(badWhole, badFraction)
}
