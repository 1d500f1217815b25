package box

// A WindowSize is the size of a terminal, in characters.
type WindowSize struct {
	Rows    uint16 `json:"rows"`
	Columns uint16 `json:"columns"`
}

// A Resizer is a [Process] whose command may have a terminal.
type Resizer interface {
	// Resize changes the size of the terminal. It does nothing if there is no terminal, or after the end.
	Resize(size WindowSize)
}

// UseTerminal gives the command a terminal. As in Docker, TERM is xterm, because the sandbox may not know the user's terminal.
func (c *Command) UseTerminal(size WindowSize) {
	if c.Terminal = &size; c.Env == nil {
		c.Env = map[string]string{}
	}
	c.Env["TERM"] = "xterm"
}

// ProgramOrShell is [Program], but for an empty argv it runs bash, or sh if the sandbox has no bash.
func ProgramOrShell(argv ...string) *Command {
	if len(argv) == 0 {
		return &Command{Script: `exec "$0"`, Shell: "bash"}
	}
	return Program(argv...)
}
