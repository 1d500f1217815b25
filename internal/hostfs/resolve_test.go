package hostfs

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

type dirList []string

func (l *dirList) Find(path string) (found string, err error) {
	for _, dir := range *l {
		if box.Within(path, dir) && len(dir) > len(found) {
			found = dir
		}
	}
	return found, nil
}

func (l *dirList) Add(dir string) error {
	*l = append(*l, dir)
	return nil
}

func sh(t *testing.T, dir, script string) {
	t.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
}

func TestOnlyTheOperatorsLinksAreFollowed(t *testing.T) {
	dir := tempDir(t)
	sh(t, dir, `mkdir -p disk/box/ws disk/deep/er skills mounted other state secret
		ln -s disk data; ln -s data/box/ws chain; ln -s disk/deep/er er; ln -s er/../../box/ws dots; ln -s loop loop
		for in in disk/box disk/box/ws skills mounted other state; do ln -s "$PWD/secret" $in/link; done
		ln -s . disk/box/ws/self; ln -s mounted/link relay; ln -s mounted alias`)
	host := &Host{User: box.CurrentUser(), HostRoot: dir + "/data/box", SkillsRoot: dir + "/skills", Protected: []string{dir + "/state"}, Writable: &dirList{}}
	expect.NoError(t, host.recordWritable(dir+"/mounted"))
	for name, want := range map[string]string{
		"data/box/ws": "disk/box/ws", "data/box/new/deep": "disk/box/new/deep", "chain": "disk/box/ws", "dots": "disk/box/ws", "other/link": "secret",
	} {
		file, err := host.Open(dir+"/"+name, true)
		expect.NoError(t, err)
		expect.Equal(t, name, file.Name(), dir+"/"+want)
		expect.Equal(t, "the status of "+name, host.Stat(dir+"/"+name).Ino, host.Stat(file.Name()).Ino)
		expect.NoError(t, file.Close())
	}
	for _, name := range []string{
		"data/box/link", "disk/box/ws/link", "chain/link/new", "data/box/ws/self", "skills/link", "mounted/link", "alias/link", "relay", "state/link",
	} {
		_, err := host.Open(dir+"/"+name, true)
		expect.Equal(t, "the class of opening "+name, box.ClassOf(err), box.ErrInvalid)
		expect.Mentions(t, err, "is a link")
		expect.Equal(t, "the inode of "+name, host.Stat(dir+"/"+name).Ino, 0)
	}
	_, err := host.Open(dir+"/loop", false)
	expect.Mentions(t, err, syscall.ELOOP.Error())
	made, _ := os.ReadDir(dir + "/secret")
	expect.Equal(t, "the entries made behind a link", len(made), 0)

	// The record still applies after the client has moved its host_root.
	expect.NoError(t, host.recordWritable(dir+"/disk/box/ws"))
	host.HostRoot = dir + "/elsewhere"
	_, err = host.Open(dir+"/disk/box/ws/link", false)
	expect.Mentions(t, err, "is a link")

	// A link of a sandbox's cannot widen the operator's mount_roots.
	host.Roots = []string{dir + "/mounted/link"}
	_, err = host.Open(dir+"/secret", false)
	expect.Mentions(t, err, "mount_roots")
}

func TestTheHostsProgramsAreNeverWritable(t *testing.T) {
	host := &Host{User: box.CurrentUser(), HostRoot: "/usr/local/LangBot/data/box", Programs: []string{"/srv/tools"}}
	for source, ok := range map[string]bool{
		"/usr": false, "/usr/local": false, "/usr/local/bin": false, "/usr/lib/python3": false, "/bin": false, "/lib64/x": false,
		"/usr/share": false, "/usr/local/go": false, "/usr/local/LangBot": false, "/srv": false, "/srv/tools/bin": false,
		"/usr/local/LangBot/data/box/default": true, "/srv/bot": true, "/library": true,
	} {
		expect.Equal(t, source, host.checkSource(source, true) == nil, ok)
		expect.NoError(t, host.checkSource(source, false))
	}
	for _, host.HostRoot = range []string{"/usr", "/usr/local", "/usr/local/bin", "/usr/lib/python3", "/srv/tools"} {
		expect.Mentions(t, host.checkSource(host.HostRoot, true), "only read-only")
	}
}

func TestAFaultOfTheMachineIsNotTheCallers(t *testing.T) {
	for errno, want := range map[syscall.Errno]box.Class{syscall.EIO: "", syscall.EMFILE: "", syscall.ENOENT: box.ErrInvalid, syscall.EACCES: box.ErrInvalid} {
		expect.Equal(t, errno.Error(), box.ClassOf(Errorf("open: %w", &os.PathError{Err: errno})), want)
	}
}
