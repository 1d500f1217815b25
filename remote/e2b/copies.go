package e2b

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"slices"
	"strings"

	"langbox/remote/internal/mirror"
)

// listScript defines list, which prints the copies that its arguments name, shallowest first.
// The lock keeps a script whose stream has failed from running at the same time as its retry.
var listScript = fmt.Sprintf(`
exec 9>%s/lock
flock 9
cd %s
list() {
	[ $# = 0 ] || { find "$@" -ignore_readdir_race -maxdepth %d -printf '%s' || kill $$; } |
		sort -zs -k1,1n -S 64M | head -zn %d
}
`, syncDir, mountsDir, mirror.ListDepth, mirror.FindFormat, mirror.MaxLines)

// applyScript removes the names in $1.gone, unpacks $1.tar, and lists the other arguments.
// A mount of one file is bound by its inode, so tar overwrites that file. Other files are removed first.
const applyScript = `
batch=$1
shift
trap 'rm -f "$batch.gone" "$batch.tar"' EXIT
xargs -0r rm -rf -- <"$batch.gone" || :
tar -xpf "$batch.tar" --overwrite --warning=no-timestamp
list "$@"`

// changesScript prints the digest of the listing, and the listing too unless that digest is $1.
const changesScript = `
known=$1
shift
listing=` + runDir + `/listing
list "$@" >$listing
digest=$(sha256sum <$listing)
printf %.64s "$digest"
[ "${digest%% *}" = "$known" ] || cat $listing`

// fetchScript prints an archive of the names in the file $1. tar's status 1 is for a file that changed as it was read.
const fetchScript = `
trap 'rm -f "$1"' EXIT
tar -cf - -C ` + mountsDir + ` --no-recursion --hard-dereference --ignore-failed-read --null -T "$1" || [ $? = 1 ]`

func (e *envd) List(ctx context.Context, known string, roots []string, read func(io.Reader) error) error {
	return e.script(ctx, read, listScript+changesScript, append([]string{known}, roots...)...)
}

func (e *envd) Apply(
	ctx context.Context, gone, roots []string, pack func(io.Writer) error, read func(io.Reader) error,
) error {
	batch := syncDir + "/" + rand.Text()
	if err := e.upload(ctx, rootUser, upload{batch + ".tar", pack}, nameList(batch+".gone", gone)); err != nil {
		return fmt.Errorf("%w: %w", mirror.ErrNotApplied, err)
	}
	return e.script(ctx, read, listScript+applyScript, append([]string{batch}, roots...)...)
}

func (e *envd) Fetch(ctx context.Context, names []string, read func(io.Reader) error) error {
	list := runDir + "/" + rand.Text() // runDir is in memory, so this works when the disk is full.
	if err := e.upload(ctx, rootUser, nameList(list, names)); err != nil {
		return err
	}
	return e.script(ctx, read, fetchScript, list)
}

// nameList returns a file in which each name ends with NUL.
func nameList(path string, names []string) upload {
	return text(path, strings.Join(append(slices.Clip(names), ""), "\x00"))
}
