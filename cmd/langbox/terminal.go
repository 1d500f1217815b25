package main

import (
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

// attachStreams gives a request the user's streams, and a terminal if tty is set.
// restore must be called before langbox prints anything itself.
func attachStreams(root *cli.Command, r *box.Request, interactive, tty bool) (restore func(), err error) {
	in, typed := descriptorOf(root.Reader)
	keyboard := &rawInput{Reader: root.Reader, fd: in}
	switch {
	case interactive && tty && !typed:
		return nil, errors.New("standard input is not a terminal: use -i without -t")
	case interactive && tty:
		r.Input = keyboard
	case interactive:
		r.Input = root.Reader
	}
	r.Stdout, r.Stderr, r.Env = raw(root.Writer), raw(root.ErrWriter), map[string]string{}

	if tty {
		screen, shown := descriptorOf(r.Stdout)
		if !shown {
			screen = in
		}
		r.Resizes = followSize(screen)
		r.UseTerminal(sizeOf(screen))
	}
	return keyboard.restore, nil
}

// followSize sends each new size of a terminal, until the program ends.
func followSize(fd int) <-chan box.WindowSize {
	changes, sizes := make(chan os.Signal, 1), make(chan box.WindowSize)
	signal.Notify(changes, syscall.SIGWINCH)
	go func() {
		for range changes {
			sizes <- sizeOf(fd)
		}
	}()
	return sizes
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
	// MakeRaw fails if the terminal has hung up, and so does the read.
	r.first.Do(func() { r.saved, _ = term.MakeRaw(r.fd) })
	return r.Reader.Read(p)
}

func (r *rawInput) restore() {
	if r.first.Do(func() {}); r.saved != nil {
		_ = term.Restore(r.fd, r.saved)
	}
}
