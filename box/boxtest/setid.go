package boxtest

import (
	"os"
	"path/filepath"
)

var setIDCases = []testCase{
	{"no set-id files", confined, func(f *fixture) {
		f.expect("touch f && ln -s f link && chmod 6751 f && stat -c %a f && chmod 4700 link && stat -c %a f", "751\n700")
		f.expect(python(`import os
fd = os.open('f', os.O_RDONLY)
for mode, change in enumerate([
    lambda mode: os.chmod('/workspace/f', mode),
    lambda mode: os.fchmod(fd, mode),
    lambda mode: os.chmod('workspace/f', mode, dir_fd=os.open('/', os.O_PATH)),
    lambda mode: os.chmod('f', mode, follow_symlinks=False),
    lambda mode: os.chmod(f'/proc/self/fd/{fd}', mode),
]):
    change(0o6700 + mode)
    print('%o' % os.stat('f').st_mode, end=' ')`), "100700 100701 100702 100703 100704")
		f.refuse("chmod u+s /usr/bin/env")
		f.refuse(python("import os; os.chmod('missing', 0o2755)"))
		f.refuse(python("import os; os.open('g', os.O_CREAT | os.O_WRONLY, 0o4755)"))
		f.refuse(python("import os; os.open('.', os.O_TMPFILE | os.O_WRONLY, 0o4755)"))
		f.refuse(python("import os; os.mknod('h', 0o104755)"))
	}},
	{"no set-id file when a name changes during chmod", confined, func(f *fixture) {
		f.expect(python(`import os
open('file', 'w').close(); os.mkdir('dir'); os.symlink('dir', 'name')
if not (child := os.fork()):
    while True:
        for target in 'file', 'dir':
            os.symlink(target, 'next'); os.rename('next', 'name')
seen = 0
for _ in range(500):
    try: os.chmod('name', 0o6755)
    except FileNotFoundError: pass
    seen |= os.stat('file').st_mode & 0o6000
os.kill(child, 9)
print(seen)`), "0")
	}},
	{"chmod does not reach the agent's descriptors", confined, func(f *fixture) {
		f.expect(python(`import os
os.symlink('/proc/self/fd', 'fds')
for fd in range(3, 32):
    try: os.chmod(f'fds/{fd}', 0o4600); print(fd)
    except OSError: pass`), "")
	}},
	{"set-group-id directories work", confined, func(f *fixture) {
		f.check(os.Chmod(f.workspace, 0o775|os.ModeSetgid))
		f.expect(`umask 022; mkdir a /tmp/fonts && touch a/f && chmod 2775 /tmp/fonts && chmod -R g+w a && cp -a a b &&
			tar cf t a && rm -r a && tar xpf t && stat -c %a /tmp/fonts a b b/f`, "2775\n2775\n2775\n664")
		info, err := os.Stat(filepath.Join(f.workspace, "b"))
		f.check(err)
		if info.Mode()&os.ModeSetgid == 0 {
			f.Errorf("the host sees the mode %v", info.Mode())
		}
	}},
}
