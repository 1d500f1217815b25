package main

import (
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"github.com/urfave/cli/v3"
	"golang.org/x/term"

	"langbox/box"
)

func terminalFlags(inputUsage string) []cli.Flag {
	return []cli.Flag{
		&cli.BoolFlag{Name: "interactive", Aliases: []string{"i"}, Usage: inputUsage},
		&cli.BoolFlag{Name: "tty", Aliases: []string{"t"}, Usage: "give the command a terminal"},
	}
}

// descriptorOf returns the descriptor of a stream, and whether the stream is a terminal.
func descriptorOf(stream any) (fd int, isTerminal bool) {
	file, ok := stream.(*os.File)
	if !ok {
		return -1, false
	}
	return int(file.Fd()), term.IsTerminal(int(file.Fd()))
}

// A console is the user's side of a command's input and terminal.
type console struct {
	stdin   io.Reader       // nil if the command gets no input
	size    *box.WindowSize // nil if the command gets no terminal
	resizes chan box.WindowSize
	restore func() // must be called before langbox prints anything itself
}

// openConsole follows the size of the user's terminal until ctx ends.
func openConsole(ctx context.Context, root *cli.Command, interactive, tty bool) (*console, error) {
	c := &console{restore: func() {}}
	in, typed := descriptorOf(root.Reader)
	switch {
	case interactive && tty && !typed:
		return nil, errors.New("standard input is not a terminal: use -i without -t")
	case interactive && tty:
		keyboard := &rawInput{Reader: root.Reader, fd: in}
		c.stdin, c.restore = keyboard, keyboard.restore
	case interactive:
		c.stdin = root.Reader
	}
	if !tty {
		return c, nil
	}
	screen, shown := descriptorOf(raw(root.Writer))
	if !shown {
		screen = in
	}
	changes := make(chan os.Signal, 1)
	signal.Notify(changes, syscall.SIGWINCH)
	c.size, c.resizes = new(sizeOf(screen)), make(chan box.WindowSize)
	go func() {
		defer signal.Stop(changes)
		for ctx.Err() == nil {
			select {
			case <-changes:
				select {
				case c.resizes <- sizeOf(screen):
				case <-ctx.Done():
				}
			case <-ctx.Done():
			}
		}
	}()
	return c, nil
}

func sizeOf(fd int) box.WindowSize {
	columns, rows, err := term.GetSize(fd)
	if err != nil || rows == 0 {
		return box.WindowSize{Rows: 24, Columns: 80}
	}
	return box.WindowSize{Rows: uint16(rows), Columns: uint16(columns)}
}

// A rawInput puts a terminal in raw mode at the first read, so that every key goes to the command.
// Until the command starts, for example during a pull, Ctrl-C still interrupts langbox.
type rawInput struct {
	io.Reader
	fd    int
	first sync.Once
	saved *term.State // set by first
}

func (r *rawInput) Read(p []byte) (int, error) {
	r.first.Do(func() { r.saved, _ = term.MakeRaw(r.fd) }) // This fails if the terminal has hung up, and so does the read.
	return r.Reader.Read(p)
}

func (r *rawInput) restore() {
	if r.first.Do(func() {}); r.saved != nil {
		_ = term.Restore(r.fd, r.saved)
	}
}
