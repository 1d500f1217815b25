package hostexec

import (
	"os"
	"path/filepath"
	"sync"

	"langbox/internal/proc"
	"langbox/internal/statedir"
)

// A loginScript is the result of [writeLogin] for the profile as it is now.
type loginScript struct {
	mu      sync.Mutex
	profile string // guarded by mu
	script  string // guarded by mu
}

// path returns "" if the command must log in by itself.
func (l *loginScript) path(dir string) string {
	profile := readProfile()
	l.mu.Lock()
	defer l.mu.Unlock()
	if profile != l.profile {
		script, err := writeLogin(dir, profile)
		if err != nil {
			return ""
		}
		l.profile, l.script = profile, script
	}
	return l.script
}

// readProfile returns the first script that a login shell reads, or "" unless every user can read it.
func readProfile() string {
	const path = "/etc/profile"
	if info, err := os.Stat(path); err != nil || info.Mode()&0o004 == 0 {
		return ""
	}
	text, _ := os.ReadFile(path) // the login shell then reports the error
	return string(text)
}

// writeLogin writes a script that does what a login shell would do, without the calls that [proc.FoldProfile] removes.
// It returns "" if the profile has no such call.
// It does so too unless sh is dash, because bash follows other rules while it logs in.
func writeLogin(dir, profile string) (string, error) {
	folded := proc.FoldProfile(profile)
	if shell, _ := os.Readlink("/bin/sh"); folded == profile || filepath.Base(shell) != "dash" {
		return "", nil
	}
	// A profile may end with `return`, so the user's profile is read from another file.
	copied, login := filepath.Join(dir, "profile"), filepath.Join(dir, "login")
	if err := statedir.WritePublic(copied, folded); err != nil {
		return "", err
	}
	return login, statedir.WritePublic(login, ". "+copied+"\n"+`[ ! -r "$HOME/.profile" ] || . "$HOME/.profile"`+"\n")
}
