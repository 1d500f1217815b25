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
