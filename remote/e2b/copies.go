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

// listedMark is older than every change that the last listing has missed.
const listedMark = runDir + "/listed"

// applyScript removes the names in $1.gone, unpacks $1.tar with the suffix $2, and lists the other arguments.
// Hard links are removed last, because that changes the time of the others.
// tar adds the suffix to what is in its way, except to a directory or a long name, so the loop moves those.
// A mount of one file is bound by its inode, so the file that tar has renamed gets the new content, and its name back.
// tar cannot rename a mount point, and overwrites it in a second run.
const applyScript = `
batch=$1 suffix=$2 since=` + listedMark + ` again=false
shift 2
trap 'rm -f "$batch".*' EXIT
[ $# != 0 ] && [ -e $since ] || { since=$batch.tar; touch $since; }
xargs -0r sh -c 'find "$@" ! -type d ! -cnewer $0 \( -links +1 -print0 -o -delete \)' $since <$batch.gone 2>/dev/null |
	sort -z | xargs -0r rm -f -- || :
xargs -0r sh -c 'find "$@" -type d -empty -delete' - <$batch.gone 2>/dev/null || :
xargs -0r sh -c 'for f; do
	base=${f##*/}
	if [ $((${#base} + ${#0})) -gt 255 ]; then
		inode=$(stat -c %i "$f") && mv -T "$f" "${f%/*}/$inode$0"
	elif [ -d "$f" ] && [ ! -L "$f" ]; then
		mv -T "$f" "$f$0"
	fi
done' $suffix <$batch.files 2>/dev/null || :
tar -xpf $batch.tar --backup=simple --suffix=$suffix --warning=no-timestamp 2>/dev/null || again=true
for bound in $(find . -maxdepth 1 -name "*$suffix"); do
	find $bound -newer $since -exec cp -p {} 0 \;
	cp -p ${bound%$suffix} $bound || again=true
	mv $bound ${bound%$suffix}
done
! $again || tar -xpf $batch.tar --overwrite --warning=no-timestamp
list "$@"`

// changesScript prints the digest of the listing, and the listing too unless that digest is $1.
// File times have coarse ticks, so the listing starts only after the tick of its mark.
const changesScript = `
known=$1 mark=` + listedMark + `
shift
: >$mark
for _ in 1 2 3 4 5 6 7 8 9; do : >$mark.later; [ -z "$(find $mark.later -newer $mark)" ] || break; sleep 0.001; done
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

func (e *envd) Apply(ctx context.Context, batch mirror.Batch, roots []string, read func(io.Reader) error) error {
	path := syncDir + "/" + rand.Text()
	gone, files := nameList(path+".gone", batch.Gone), nameList(path+".files", batch.Files)
	if err := e.upload(ctx, rootUser, upload{path + ".tar", batch.Pack}, gone, files); err != nil {
		return fmt.Errorf("%w: %w", mirror.ErrNotApplied, err)
	}
	return e.script(ctx, read, listScript+applyScript, append([]string{path, batch.Suffix}, roots...)...)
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
