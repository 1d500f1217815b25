package hostfs

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

func tempDir(t *testing.T) string { return ResolveSetting(t.TempDir()) }

func TestWhichSourcesMayBeMounted(t *testing.T) {
	host := &Host{HostRoot: "/root/LangBot/data/box", Protected: []string{"/var/lib/langbox"}}
	for source, ok := range map[string]bool{
		"/": false, "/etc": false, "/etc/ssl": false, "/proc/1": false, "/var": false, "/var/lib/langbox/runs": false,
		"/root": false, "/root/.ssh": false, "/root/LangBot": false, "/root/LangBot/data/box2": false,
		"/root/LangBot/data/box/default": true, "/etcetera": true, "/srv/bot": true, "/var/lib/langbot": true,
	} {
		expect.Equal(t, source, host.checkSource(source, false) == nil, ok)
	}
	for _, hostRoot := range []string{"/", "/root", "/etc"} {
		host.HostRoot = hostRoot
		expect.Equal(t, "with host_root "+hostRoot, host.checkSource("/root/.ssh", false) == nil || host.checkSource("/etc/ssl", false) == nil, false)
	}
	host.Roots = []string{"/srv/bot"}
	expect.NoError(t, host.checkSource("/srv/bot/a", false))
	expect.Mentions(t, host.checkSource("/srv/other", false), "mount_roots")
}

func TestLinksAreJudgedByWhereTheyLead(t *testing.T) {
	dir := tempDir(t)
	host := &Host{User: box.CurrentUser(), Protected: []string{dir + "/state"}}
	expect.NoError(t, os.Mkdir(dir+"/state", 0o755))
	for name, target := range map[string]string{"in": "state", "dangling": "state/new", "fine": "."} {
		expect.NoError(t, os.Symlink(target, dir+"/"+name))
	}
	expect.NoError(t, syscall.Mkfifo(dir+"/fifo", 0o644))
	for _, name := range []string{"in", "in/new", "dangling", "fifo"} {
		_, err := host.Open(dir+"/"+name, true)
		expect.Equal(t, "the class of opening "+name, box.ClassOf(err), box.ErrInvalid)
	}
	made, _ := filepath.Glob(dir + "/state/*")
	expect.Equal(t, "what was made in the protected directory", made, nil)

	file, err := host.Open(dir+"/fine/a/b", true)
	expect.NoError(t, err)
	defer file.Close()
	expect.Equal(t, "the resolved name", file.Name(), dir+"/a/b")
}

func TestASwappedLinkNeverWins(t *testing.T) {
	dir := tempDir(t)
	host := &Host{User: box.CurrentUser(), Protected: []string{dir + "/state"}}
	expect.NoError(t, os.Mkdir(dir+"/state", 0o755))
	forbidden, err := os.Stat(dir + "/state")
	expect.NoError(t, err)
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for path := dir + "/source"; ; {
			select {
			case <-stop:
				return
			default:
				_, _, _, _ = os.Mkdir(path, 0o755), os.Remove(path), os.Symlink("state", path), os.Remove(path)
			}
		}
	}()
	for range 2000 {
		if file, err := host.Open(dir+"/source", false); err == nil {
			if opened, _ := file.Stat(); os.SameFile(opened, forbidden) {
				t.Error("the protected directory was opened")
			}
			_ = file.Close()
		}
	}
	close(stop)
	<-stopped
}

func TestWhatIsInAMountPointsWayIsRenamed(t *testing.T) {
	dir, outside := tempDir(t), tempDir(t)
	host := &Host{User: box.CurrentUser()}
	expect.NoError(t, os.Symlink(outside, dir+"/link"))
	expect.NoError(t, os.WriteFile(dir+"/file", []byte("kept"), 0o644))
	expect.NoError(t, syscall.Mkfifo(dir+"/fifo", 0o644))
	expect.NoError(t, os.Mkdir(dir+"/locked", 0))
	expect.NoError(t, os.Chmod(dir, 0))
	workspace, err := host.Open(dir, true)
	expect.NoError(t, err)
	defer workspace.Close()
	for _, name := range []string{"link", "file", "fifo", "locked"} {
		expect.NoError(t, host.MakeMountPoint(workspace, name+"/skill", true))
		info, err := os.Lstat(dir + "/" + name)
		expect.NoError(t, err)
		expect.Equal(t, name+" is a directory to enter", info.IsDir() && info.Mode()&Enterable == Enterable, true)
	}
	strays, _ := filepath.Glob(outside + "/*")
	expect.Equal(t, "what was made outside", strays, nil)
	displaced, _ := filepath.Glob(dir + "/file.displaced-*")
	content, err := os.ReadFile(displaced[0])
	expect.NoError(t, err)
	expect.Equal(t, "the file that was in the way", string(content), "kept")
}
