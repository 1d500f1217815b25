package boxtest

import (
	"bufio"
	"io"
	"strings"
	"time"

	"langbox/box"
)

var terminalCases = []testCase{
	{"a terminal has a size, and turns Ctrl-C into a signal", confined, func(f *fixture) {
		process := f.start(&box.Command{
			Script: `trap 'stty size >&2; exit 5' INT; stty size </dev/tty; while :; do sleep 0.01; done`,
			Stdin:  true, Terminal: &box.WindowSize{Rows: 24, Columns: 80},
		})
		if line, _ := bufio.NewReader(process.Stdout()).ReadString('\n'); line != "24 80\r\n" {
			f.Errorf("the first size is %q", line)
		}
		process.Resize(box.WindowSize{Rows: 50, Columns: 132})
		f.expect("true", "") // The agent takes its messages in order, so it has resized the terminal.
		_, err := io.WriteString(process.Stdin(), "\x03")
		f.check(err)
		if got := f.finish(process); got.Code != 5 || got.stdout != "^C50 132" || got.stderr != "" {
			f.Errorf("got %+v", got)
		}
	}},
	{"a terminal loses no output, and is freed at the end", confined, func(f *fixture) {
		// This is more than a pipe holds, and nothing reads it before the exit.
		process := f.start(&box.Command{
			Script: `trap '' HUP; sleep 300 & head -c 66000 /dev/zero | tr '\0' x`, Terminal: &box.WindowSize{},
		})
		select {
		case <-process.Done():
		case <-time.After(time.Second): // How much fits depends on the sizes of the writes.
		}
		if got := f.finish(process); got.stdout != strings.Repeat("x", 66000) {
			f.Errorf("got %d bytes, and the status %d", len(got.stdout), got.Code)
		}
		f.expect("ls /dev/pts", "ptmx")
	}},
}
