package box

import "strings"

// An Inheritor is a [Backend] whose commands get some of their client's variables.
type Inheritor interface {
	// Inherit returns the backend for a client that has the environment env.
	Inherit(env []string) Backend
}

// Getenv returns a variable of an environment, or "".
func Getenv(env []string, name string) string {
	for _, entry := range env {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}
