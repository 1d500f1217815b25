package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v3"

	"langbox/daemon/service"
	"langbox/runtime/audit/logs"
)

const defaultTail = 20

func logsCommand() *cli.Command {
	return &cli.Command{
		Name:                   "logs",
		Usage:                  "show the standard error of managed processes, and how recent commands ended",
		ArgsUsage:              "[SERVER | SESSION [PROCESS]]",
		UseShortOptionHandling: true,
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "follow", Aliases: []string{"f"}, Usage: "keep showing new lines"},
			&cli.StringFlag{
				Name: "tail", Aliases: []string{"n"}, Usage: "show the last `N` lines of each log, or all",
				DefaultText: fmt.Sprintf("%d, or all for one process", defaultTail),
			},
		},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			query, err := logQuery(cmd)
			if err != nil {
				return err
			}
			printer := &logPrinter{out: cmd.Root().Writer}
			err = errors.Join(socketOf(cmd).Logs(ctx, query, printer.print), printer.flush())
			if err != nil {
				return failure(ctx, err, 1)
			}
			return nil
		},
	}
}

func logQuery(cmd *cli.Command) (query service.LogQuery, err error) {
	args := cmd.Args()
	if args.Len() > 2 {
		return query, errors.New("usage: langbox logs [-f] [-n N] [SESSION [PROCESS]]; `langbox ps -a` lists the names")
	}
	query = service.LogQuery{Name: args.Get(0), Process: args.Get(1), Tail: defaultTail, Follow: cmd.Bool("follow")}
	switch tail := cmd.String("tail"); {
	case tail == "all" || tail == "" && query.Process != "":
		query.Tail = -1
	case tail != "":
		if query.Tail, err = strconv.Atoi(tail); err != nil {
			return query, fmt.Errorf("--tail must be a number or all, not %q", tail)
		}
	}
	return query, nil
}

// A logPrinter prints a heading for each log, and indents its lines. A bar marks each line of
// standard error, so that a process cannot forge a heading or a note of langbox.
type logPrinter struct {
	out     io.Writer
	text    strings.Builder // not yet written
	current logs.Name
	inLine  bool // the latest line of standard error has not ended
}

func (p *logPrinter) print(l *logs.Log) error {
	if len(l.Entries) == 0 {
		return nil
	}
	if l.Name != p.current {
		p.current = l.Name
		heading := printable(l.Session)
		if l.Process != "" {
			heading += " " + processName(l.Process, l.Program, l.Command)
		}
		p.line("%s", heading)
	}
	if l.Gap {
		p.line("  …")
	}
	for _, entry := range l.Entries {
		stamp := entry.Time.Local().Format(time.Stamp)
		if !entry.Stderr {
			p.line("  %s  %s", stamp, oneLine.Replace(entry.Text))
			continue
		}
		// A progress bar redraws its line with a carriage return.
		for line := range strings.Lines(strings.ReplaceAll(entry.Text, "\r", "\n")) {
			if !p.inLine && line == "\n" {
				continue
			}
			if !p.inLine {
				fmt.Fprintf(&p.text, "  %s  | ", stamp)
			}
			p.text.WriteString(line)
			p.inLine = !strings.HasSuffix(line, "\n")
		}
	}
	return p.write()
}

func (p *logPrinter) line(format string, args ...any) {
	p.endLine()
	fmt.Fprintf(&p.text, format+"\n", args...)
}

func (p *logPrinter) endLine() {
	if p.inLine {
		p.inLine = false
		p.text.WriteByte('\n')
	}
}

func (p *logPrinter) write() error {
	defer p.text.Reset()
	_, err := io.WriteString(p.out, p.text.String())
	return err
}

// flush ends the last line.
func (p *logPrinter) flush() error {
	p.endLine()
	return p.write()
}
