//go:build linux

package quota

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/internal/hostfs"
)

// TestMain runs the tests in a mount namespace of their own.
func TestMain(m *testing.M) {
	const sealed = "LANGBOX_TEST_SEALED"
	if os.Getenv(sealed) != "" {
		os.Exit(m.Run())
	}
	again := exec.Command(os.Args[0], os.Args[1:]...)
	again.Env, again.Stdout, again.Stderr = append(os.Environ(), sealed+"=1"), os.Stdout, os.Stderr
	again.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
	if err := again.Run(); err != nil {
		fmt.Println("FAIL (these tests need root):", err)
		os.Exit(1)
	}
}

var tenant = box.User{UID: 54321, GID: 54321}

type fixture struct {
	*testing.T
	*Manager
	path string
}

// newFixture makes a tenant's directory with one of everything in it.
func newFixture(t *testing.T) *fixture {
	manager := &Manager{State: t.TempDir(), Settings: Settings{Images: true, MaxImageMB: 1024}}
	f := &fixture{t, manager, filepath.Join(t.TempDir(), "a 工作区")}
	expect.NoError(t, os.Mkdir(f.path, 0o750))
	f.shell(`mkdir -p a/b locked; echo text >a/b/file; head -c 300000 /dev/urandom >'a/ran dom'; truncate -s 1G sparse; echo end >>sparse
		ln a/b/file twin; ln -s /etc/passwd link; ln -s nowhere dangling; mkfifo fifo; echo x >locked/file; chmod 755 twin
		chown -Rh 54321:54321 . ..; chown 7:7 locked/file; chmod 0 locked; touch -hd @1000000000.5 a link twin`)
	expect.NoError(t, unix.Setxattr(f.path+"/twin", "user.note", []byte("kept"), 0))
	t.Cleanup(func() { expect.NoError(t, f.hold(0, true).Missing) })
	return f
}

func (f *fixture) try(script string) (string, error) {
	cmd := exec.Command("sh", "-ec", `cd "$1"; `+script, "sh", f.path)
	output, err := cmd.CombinedOutput()
	return strings.TrimSpace(string(output)), err
}

func (f *fixture) shell(script string) string {
	f.Helper()
	output, err := f.try(script)
	if err != nil {
		f.Fatalf("%s: %v\n%s", script, err, output)
	}
	return output
}

func (f *fixture) describe() string {
	note := make([]byte, 16)
	n, err := unix.Getxattr(f.path+"/a/b/file", "user.note", note)
	expect.NoError(f, err)
	return string(note[:n]) + f.shell(`find . \( -type d -printf '%p %m %U %G %T@\n' \) -o -printf '%p %y %m %U %G %T@ %s %n %l\n' | sort
		cat twin a/ran* | cksum; tail -c 4 sparse; [ $(du -sk . | cut -f1) -lt 1000 ]`)
}

func (f *fixture) holdAs(owner box.User, limitMB int) (*box.Quota, error) {
	return f.Hold(f.path, owner, limitMB)
}

func (f *fixture) hold(limitMB int, release bool) *box.Quota {
	f.Helper()
	quota, err := f.holdAs(tenant, limitMB)
	expect.NoError(f, err)
	if release {
		quota.Release()
	}
	return quota
}

// reboot takes away what a reboot does: the mounts.
func (f *fixture) reboot() {
	_, _ = unix.Unmount(f.path, 0), unix.Unmount(f.volume(f.path).mountPoint(), 0)
}

// freeMB returns how many MB more the directory takes, up to 40.
func (f *fixture) freeMB() string {
	return f.shell(`said=$(LC_ALL=C dd if=/dev/zero of=big bs=64k count=640 2>&1) || echo "$said" | grep -q "No space left"
		echo $((($(stat -c %s big) + 524288) / 1048576)); rm big`)
}

func (f *fixture) expectNoLeftovers() {
	expect.Equal(f, "what is beside the directory", f.shell("ls -A .."), filepath.Base(f.path))
}

func TestACrashAtAnyStepOfAMoveLosesNothing(t *testing.T) {
	crash := errors.New("crash")
	moves := map[string][]string{
		"in":  {"record", "make the placeholder", "swap", "copy in", "sync the parent", "commit", "sync the commit", "mount"},
		"out": {"unmount", "record", "freeze", "copy out", "commit", "sync the commit", "swap back"},
	}
	for direction, steps := range moves {
		for _, step := range steps {
			t.Run(direction+" "+step, func(t *testing.T) {
				f := newFixture(t)
				before := f.describe()
				v := f.volume(f.path)
				v.crashAt = func(next string) error {
					if next == step {
						return crash
					}
					return nil
				}
				if direction == "in" {
					expect.Equal(t, "the move's end", v.moveIn(16, tenant.UID), crash)
				} else {
					expect.Equal(t, "the bound", f.hold(16, true).Bound, box.ByImage)
					expect.NoError(t, v.reconcile())
					expect.Equal(t, "the move's end", v.moveOut(), crash)
				}
				f.reboot()
				expect.NoError(t, f.Mount(f.path))
				expect.Equal(t, "the files", f.describe(), before)
				f.expectNoLeftovers()
				f.shell("touch new")
			})
		}
	}
}

func TestAMoveIsNotCommittedAfterAFailedSync(t *testing.T) {
	disk := filepath.Join(t.TempDir(), "disk")
	image, err := os.Create(disk + ".img")
	expect.NoError(t, err)
	defer image.Close()
	expect.NoError(t, format(image, 16, size{}, "-J", "size=8"))
	expect.NoError(t, mountEmpty(image, disk))
	f := &fixture{t, &Manager{State: t.TempDir()}, filepath.Join(disk, dataName)}
	t.Cleanup(func() { expect.NoError(t, errors.Join(unmount(disk), unmount(f.volume(f.path).mountPoint()))) })
	f.shell("echo kept >file")

	v := f.before("sync the parent", func() error {
		const shutdown = 0x8004587d // EXT4_IOC_SHUTDOWN makes every later sync fail
		top, err := os.Open(disk)
		expect.NoError(t, err)
		defer top.Close()
		return unix.IoctlSetPointerInt(int(top.Fd()), shutdown, 0)
	})
	expect.Equal(t, "the move fails with EIO", errors.Is(v.moveIn(16, 0), unix.EIO), true)
	_, err = os.Lstat(filepath.Join(v.dir, imageName))
	expect.Equal(t, "the image is not committed", errors.Is(err, os.ErrNotExist), true)

	expect.NoError(t, unmount(disk))
	expect.NoError(t, mountImage(image, disk))
	expect.NoError(t, v.reconcile())
	expect.Equal(t, "the file", f.shell("cat file"), "kept")
}

func TestAQuotaFollowsItsHolders(t *testing.T) {
	f := newFixture(t)
	before := f.describe()
	first := f.hold(16, false)
	expect.Equal(t, "the files", f.describe(), before)
	expect.Equal(t, "the free space", f.freeMB(), "16")
	expect.Mentions(t, f.shell(`findmnt -no OPTIONS .`), "nosuid,nodev")
	expect.Equal(t, "the image's mode", f.shell(`stat -c '%a %u' `+f.volume(f.path).dir+"/"+imageName), "600 0")

	expect.Equal(t, "a looser holder's bound", f.hold(32, true).Bound, box.ByImage)
	expect.Mentions(t, f.hold(8, true).Missing, "only while no session")
	f.hold(0, true)
	expect.Mentions(t, f.Release(f.path), "a session uses the directory")
	expect.Equal(t, "the free space while it is held", f.freeMB(), "16")

	first.Release()
	other, err := f.holdAs(box.User{UID: 7, GID: 7}, 32)
	expect.NoError(t, err)
	other.Release()
	expect.Equal(t, "another user's hold", other.Missing, errNotOwner)
	f.hold(box.KeepQuota, true)
	expect.Equal(t, "the free space after those", f.freeMB(), "16")
	f.hold(32, true)
	expect.Equal(t, "the free space after a change", f.freeMB(), "32")
	f.hold(0, true)
	expect.Equal(t, "the free space with no quota", f.freeMB(), "40")
	f.expectNoLeftovers()
}

func TestADirectoryInUseIsNotMoved(t *testing.T) {
	f := newFixture(t)
	elsewhere := &fixture{t, &Manager{State: f.State}, f.path} // as another process
	defer elsewhere.hold(box.KeepQuota, false).Release()
	expect.Mentions(t, f.hold(16, true).Missing, "only while no session")
}

func TestADirectoryAboveItsQuotaIsKeptAndCannotGrow(t *testing.T) {
	f := newFixture(t)
	f.shell("head -c 20M /dev/zero >old; seq 2000 | xargs touch")
	expect.Equal(t, "the bound", f.hold(4, true).Bound, box.ByImage)
	expect.Equal(t, "what is kept", f.shell("stat -c %s old; ls [0-9]* | wc -l"), "20971520\n2000")
	f.shell("rm [0-9]*")
	expect.Equal(t, "the free space", f.freeMB(), "0")
	f.shell("rm old; sync -f .")
	f.hold(4, true)
	expect.Equal(t, "the free space once it is emptied", f.freeMB(), "4")
}

func TestNothingIsWrittenWhileTheImageIsAway(t *testing.T) {
	f := newFixture(t)
	before := f.describe()
	f.hold(16, true)
	f.reboot()
	if output, err := f.try("touch lost"); err == nil {
		t.Error("root wrote to the mount point:", output)
	}
	volumes, err := f.Volumes()
	expect.NoError(t, err)
	expect.Equal(t, "the volumes", volumes, []Volume{{f.path, 16, false}})
	f.hold(16, true)
	expect.Equal(t, "the files", f.describe(), before)
	expect.NoError(t, f.Release(f.path))
	expect.Equal(t, "the plain directory's files", f.describe(), before)
	expect.Mentions(t, f.Release(f.path), "plain directory")
}

func (f *fixture) below(name string) *fixture {
	return &fixture{f.T, f.Manager, filepath.Join(f.path, name)}
}

// before returns the directory's settled volume, whose moves call do before a step.
func (f *fixture) before(step string, do func() error) *volume {
	v := f.volume(f.path)
	expect.NoError(f, v.reconcile())
	v.crashAt = func(next string) error {
		if next == step {
			return do()
		}
		return nil
	}
	return v
}

func TestAMoveIsRefusedWhileItsNameIsTaken(t *testing.T) {
	f := newFixture(t)
	staging := "../" + f.volume(f.path).stagingName()
	for _, limitMB := range []int{16, 32} { // going in, and going out
		f.shell("mkdir -m 700 " + staging + "; echo kept >" + staging + "/file")
		expect.Mentions(t, f.hold(limitMB, true).Missing, "rename or remove")
		f.reboot()
		expect.NoError(t, f.Mount(f.path))
		expect.Equal(t, "root's file and the tenant's", f.shell("cat "+staging+"/file twin; rm -r "+staging), "kept\ntext")
		expect.NoError(t, f.hold(limitMB, true).Missing)
	}
}

func TestAMoveRemovesOnlyWhatItCopied(t *testing.T) {
	for name, c := range map[string]struct{ meddling, kept string }{
		"in the staging's place": {"mv $staging old; mv roots $staging", "file"},
		"inside the staging":     {"mv roots $staging/a/", "a/roots/file"},
	} {
		for _, direction := range []string{"in", "out"} {
			t.Run(name+" going "+direction, func(t *testing.T) {
				f, crash := newFixture(t), errors.New("crash")
				parent, staging := f.below(".."), f.volume(f.path).stagingName()
				parent.shell("mkdir -m 700 roots; echo kept >roots/file")
				meddle := func() error { parent.shell("staging=" + staging + "; " + c.meddling); return crash }
				if direction == "in" {
					expect.Equal(t, "the move's end", f.before("mount", meddle).moveIn(16, tenant.UID), crash)
				} else {
					f.hold(16, true)
					expect.Equal(t, "the move's end", f.before("commit", meddle).moveOut(), crash)
				}
				expect.NoError(t, f.Mount(f.path))
				expect.Equal(t, "root's file", parent.shell("cat "+staging+"/"+c.kept+"; rm -r "+staging), "kept")
				expect.Equal(t, "the tenant's file", f.shell("touch new; cat twin"), "text")
			})
		}
	}
}

func TestAnImageIsNotMountedInAnotherUsersDirectory(t *testing.T) {
	f := newFixture(t)
	f.hold(16, true)
	f.reboot()
	parent := filepath.Dir(f.path)
	expect.NoError(t, errors.Join(os.Rename(parent, parent+".old"), os.Mkdir(parent, 0o755)))
	expect.Mentions(t, f.Mount(f.path), "another user")
	expect.NoError(t, errors.Join(os.Remove(parent), os.Rename(parent+".old", parent)))
}

func TestAHoldInOrAroundADirectoryKeepsItFromMoving(t *testing.T) {
	for _, name := range []string{"a/b", "a/b/file", "..", "../.."} {
		f := newFixture(t)
		for _, limitMB := range []int{16, 8} { // going in, and going out
			for _, manager := range []*Manager{f.Manager, {State: f.State}} {
				other := (&fixture{t, manager, filepath.Join(f.path, name)}).hold(box.KeepQuota, false)
				expect.Mentions(t, f.hold(limitMB, true).Missing, "only while no session")
				if limitMB == 8 {
					expect.Mentions(t, f.Release(f.path), "a session uses the directory")
				}
				other.Release()
			}
			expect.NoError(t, f.hold(limitMB, true).Missing)
		}
	}
}

func TestAHoldBesideADirectoryLetsItMove(t *testing.T) {
	f := newFixture(t)
	f.shell("mkdir ../beside")
	defer f.below("../beside").hold(box.KeepQuota, false).Release()
	expect.NoError(t, f.hold(16, true).Missing)
}

func TestABusyImageStays(t *testing.T) {
	f, elsewhere := newFixture(t), t.TempDir()
	f.hold(16, true)
	f.shell("mount --bind a " + elsewhere)
	defer unix.Unmount(elsewhere, 0) //nolint:errcheck // else the directory's removal fails
	for _, dir := range []string{f.path + "/a", elsewhere} {
		file, err := os.Create(dir + "/new")
		expect.NoError(t, err)
		expect.Mentions(t, f.Release(f.path), "a program uses the directory")
		expect.Mentions(t, f.hold(8, true).Missing, "a program uses the directory")
		expect.Equal(t, "a looser holder's bound", f.hold(32, true).Bound, box.ByImage)
		_, err = file.WriteString("late")
		expect.NoError(t, errors.Join(err, file.Close()))
		expect.Equal(t, "what was written", f.shell("cat a/new"), "late")
	}
	expect.NoError(t, f.Release(f.path))
	expect.Mentions(t, os.WriteFile(elsewhere+"/lost", nil, 0o644), "read-only")
}

func TestImagesDoNotNest(t *testing.T) {
	f := newFixture(t)
	expect.NoError(t, f.below("a").hold(32, true).Missing)
	f.below("a").reboot()
	expect.Mentions(t, f.hold(16, true).Missing, "an image of its own")
	expect.NoError(t, f.Release(f.path+"/a"))
	f.hold(16, true)
	expect.Equal(t, "why it has no quota", f.below("a").hold(32, true).Missing, errNested)
	expect.Equal(t, "its free space", f.below("a").freeMB(), "16")
}

func TestARenamedDirectorySaysWhereItsFilesAre(t *testing.T) {
	f := newFixture(t)
	before := f.describe()
	f.hold(16, true)
	f.reboot()
	parent := filepath.Dir(f.path)
	expect.NoError(t, os.Rename(parent, parent+".new"))
	moved := &fixture{t, f.Manager, filepath.Join(parent+".new", filepath.Base(f.path))}
	for _, limitMB := range []int{16, 0, box.KeepQuota} {
		_, err := moved.holdAs(tenant, limitMB)
		expect.Mentions(t, err, "langbox quota list", "move the directory back")
	}
	expect.Mentions(t, f.Release(moved.path), "langbox quota list")
	expect.Mentions(t, f.Release(f.path), "move it back")
	expect.NoError(t, errors.Join(os.Rename(parent+".new", parent), f.Release(f.path)))
	expect.Equal(t, "the files", f.describe(), before)
}

func TestRemovalEntersNoMount(t *testing.T) {
	f, tree := newFixture(t), t.TempDir()
	before := f.describe()
	f.shell("mkdir " + tree + "/in; mount --bind . " + tree + "/in")
	defer unix.Unmount(tree+"/in", 0) //nolint:errcheck // else the directory's removal fails
	for _, name := range []string{tree, tree + "/in"} {
		expect.Mentions(t, hostfs.Remove(t.Context(), nil, name), "mounted")
	}
	expect.Equal(t, "the mounted files", f.describe(), before)
}
