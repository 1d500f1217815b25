package hostexec

import (
	"os"
	"path/filepath"
	"testing"

	"langbox/box"
	"langbox/box/boxtest"
)

func TestUnlimitedConformance(t *testing.T) {
	boxtest.Run(t, boxtest.Subject{Backend: NewUnlimited(), Owner: box.CurrentUser(), Dir: t.TempDir()})
}

func TestUnlimitedConformanceWithAwkwardPaths(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "my 'bot' 机器人 $HOME")
	if err := os.Mkdir(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	boxtest.Run(t, boxtest.Subject{Backend: NewUnlimited(), Owner: box.CurrentUser(), Dir: dir})
}

func TestUnlimitedClaimsNothing(t *testing.T) {
	abilities, err := NewUnlimited().Probe(t.Context())
	isolated := NewUnlimited().Traits().Isolated
	if err != nil || isolated || abilities.Enforced != (box.Enforced{}) || abilities.Cgroups == "" {
		t.Errorf("got %+v, %v", abilities, err)
	}
}
