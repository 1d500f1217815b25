package provision

import (
	"log/slog"
	"testing"

	"langbox/box"
	"langbox/hostexec"
	"langbox/internal/expect"
)

func TestNoSpareIsMadeOnAFullDisk(t *testing.T) {
	const wholeDiskMB = 1 << 30
	p := &Provisioner{Storage: &Storage{}, Reserve: wholeDiskMB, Log: slog.New(slog.DiscardHandler)}
	s := p.newSandbox(box.Shape{Spare: true, Owner: box.CurrentUser()}, t.TempDir())

	err := s.prepare(t.Context(), hostexec.NewUnlimited(), 64)
	expect.Equal(t, "the class of the error", box.ClassOf(err), box.ErrCapacity)
}
