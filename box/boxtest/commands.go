package boxtest

import (
	"bufio"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"langbox/box"
)

// holdLock is a command that holds a file lock for as long as it runs.
const holdLock = `python3 -c "import fcntl, time; f = open('lock', 'w'); fcntl.flock(f, fcntl.LOCK_EX)
open('locked', 'w'); time.sleep(300)"`

// lockIsHeld can ask a remote sandbox only while it is open.
func (f *fixture) lockIsHeld() bool {
	if f.Backend.Traits().Remote {
		return f.run(`python3 -c "import fcntl; fcntl.flock(open('lock'), fcntl.LOCK_EX | fcntl.LOCK_NB)"`).Code != 0
	}
	file, err := os.Open(filepath.Join(f.workspace, "lock"))
	f.check(err)
	defer file.Close()
	return syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) != nil
}

var commandCases = []testCase{
	{"streams and status", always, func(f *fixture) {
		if got := f.run("echo out; echo err >&2; exit 3"); got.Code != 3 || got.stdout != "out" || got.stderr != "err" {
			f.Errorf("got %+v", got)
		}
		if got := f.run("kill -TERM $$"); got.Code != 128+int(syscall.SIGTERM) {
			f.Errorf("death by TERM gave status %d", got.Code)
		}
		f.expect("echo again > /dev/stdout; cat", "again")
		f.expect("yes | head -c 3000000 | wc -c", "3000000")
	}},
	{"arguments and variables stay literal", always, func(f *fixture) {
		const odd = "a 'b' $(c) \"d\" \\ 中文\n\xff"
		f.expectFrom(box.Program("printf", "%s|", odd, ""), odd+"||")
		f.expectFrom(&box.Command{Script: `printf %s "$V"`, Env: map[string]string{"V": odd}}, odd)
		f.expect(`echo "${V-unset}"`, "unset")
		f.expectFrom(&box.Command{Script: `echo "$PATH"`, Env: map[string]string{"PATH": "/mine:/usr/bin:/bin"}},
			"/mine:/usr/bin:/bin")
	}},
	{"nothing of the daemon leaks in", always, func(f *fixture) {
		f.Setenv("BOXTEST_SECRET", "hunter2")
		f.expect(`echo "${BOXTEST_SECRET-none}" $LANGBOX_PATH`, "none")
		f.expect(`exec python3 -c "
import os
def is_open(fd):
    try: return bool(os.fstat(fd))
    except OSError: return False
print([fd for fd in range(1024) if is_open(fd)])"`, "[0, 1, 2]")
	}},
	{"a script beyond the argument limit", always, func(f *fixture) {
		f.expect("wc -c <<'END'\n"+strings.Repeat("x", 3<<20)+"\nEND", "3145729")
	}},
	{"the working directory is made", always, func(f *fixture) {
		f.expectFrom(&box.Command{Script: "touch made", Dir: "/workspace/a b/深"}, "")
		f.awaitFile("a b/深/made")
		_, err := f.box().Start(f.Context(), &box.Command{Script: ":", Dir: "/workspace/a b/深/made/below"})
		if !errors.Is(err, box.ErrInvalid) {
			f.Errorf("a file as the working directory gave %v", err)
		}
	}},
	{"files are the owner's on both sides", always, func(f *fixture) {
		f.write(filepath.Join(f.workspace, "in"), "private")
		f.expect("cat /workspace/in; mkdir d; echo back > d/out", "private")
		var stat syscall.Stat_t
		f.check(syscall.Stat(filepath.Join(f.workspace, "d/out"), &stat))
		if int(stat.Uid) != f.Owner.UID || int(stat.Gid) != f.Owner.GID {
			f.Errorf("the file belongs to %d:%d, want %+v", stat.Uid, stat.Gid, f.Owner)
		}
		f.expect("tar cf t.tar --owner=1234 in && rm in && tar xf t.tar --no-same-owner && cat in", "private")
	}},
	{"a nested mount", always, func(f *fixture) {
		skill := f.mkdir("skill")
		f.mkdir("workspace/skill")
		f.write(filepath.Join(skill, "SKILL.md"), "hello")
		f.bind(skill, "/workspace/skill", false)
		f.expect("cat /workspace/skill/SKILL.md", "hello")
	}},
	{"an ordinary Unix", always, func(f *fixture) {
		f.expect(`echo x > "$HOME/f" && echo y > "${TMPDIR:-/tmp}/f" && python -c 'print(1)'`, "1")
		f.expect(python(`import multiprocessing, os, socket, threading
with multiprocessing.Pool(2) as pool: print(pool.map(abs, [-1, -2]))
os.openpty()
print(socket.gethostbyname('localhost'))`), "[1, 2]\n127.0.0.1")
	}},
	{"input is a stream", always, func(f *fixture) {
		cat := f.start(&box.Command{Script: "cat; echo end", Stdin: true, Budget: &f.shape.Limits})
		_, err := io.WriteString(cat.Stdin(), "one\n")
		f.check(err)
		if line, err := bufio.NewReader(cat.Stdout()).ReadString('\n'); line != "one\n" {
			f.Errorf("read %q, %v", line, err)
		}
		f.check(cat.Stdin().Close())
		if got := f.finish(cat); got.stdout != "end" {
			f.Errorf("after closing its input: %+v", got)
		}
	}},
	{"commands run side by side", always, func(f *fixture) {
		waiter := f.start(&box.Command{Script: "until [ -e go ]; do sleep 0.02; done; echo met"})
		f.expect("touch go", "")
		if got := f.finish(waiter); got.stdout != "met" {
			f.Errorf("got %+v", got)
		}
	}},
	{"a background child lives until the sandbox closes", always, func(f *fixture) {
		f.expect("(until [ -e go ]; do sleep 0.02; done; head -c 300000 /dev/zero && "+holdLock+") & echo started", "started")
		f.expect("touch go", "")
		f.awaitFile("locked") // the child's output was neither refused nor blocked
		if !f.lockIsHeld() {
			f.Error("the child has ended early")
		}
		sandbox := f.sandbox
		f.close()
		if !f.Backend.Traits().Remote {
			f.await("the child has ended", func() bool { return !f.lockIsHeld() })
		} else if _, err := sandbox.Start(f.Context(), &box.Command{Script: ":", Dir: "/"}); err == nil {
			f.Error("a closed sandbox ran a command")
		}
	}},
	{"stopping sends TERM, then KILL", always, func(f *fixture) {
		polite := f.start(&box.Command{Script: "trap 'echo tidied; exit 9' TERM; touch ready; while :; do sleep 0.02; done"})
		f.awaitFile("ready")
		f.check(polite.Stop(waitTimeout))
		if got := f.finish(polite); got.Code != 9 || got.stdout != "tidied" {
			f.Errorf("got %+v", got)
		}
		deaf := f.start(&box.Command{Script: "trap '' TERM; touch deaf; sleep 300"})
		f.awaitFile("deaf")
		f.check(deaf.Stop(10 * time.Millisecond))
		if got := f.finish(deaf); got.Code != 137 {
			f.Errorf("got %+v", got)
		}
	}},
	{"stopping ends the whole tree, and only that", tracked, func(f *fixture) {
		bystander := f.start(&box.Command{Script: "cat; echo spared", Stdin: true})
		victim := f.start(&box.Command{Script: "(trap '' TERM; setsid " + holdLock + " &); sleep 300"})
		f.awaitFile("locked")
		f.check(victim.Stop(10 * time.Millisecond))
		f.finish(victim)
		f.await("the process that called setsid has ended", func() bool { return !f.lockIsHeld() })
		f.check(bystander.Stdin().Close())
		if got := f.finish(bystander); got.stdout != "spared" {
			f.Errorf("got %+v", got)
		}
	}},
}
