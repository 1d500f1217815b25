//go:build linux

package stream

import (
	"bytes"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"langbox/internal/agent/link"
	"langbox/internal/expect"
)

func TestAWriteAfterTheLastListingIsKept(t *testing.T) {
	shell := func(dir, script string) []byte {
		output, err := exec.Command("sh", "-ec", "cd $0; "+script, dir).Output()
		expect.NoError(t, err)
		return output
	}
	pod := t.TempDir()
	files, err := os.OpenRoot(pod)
	expect.NoError(t, err)
	defer files.Close()
	s, listing := &server{files: files}, Listing{Roots: []string{"0", "1", "3"}, MaxDepth: 9, MaxLines: 99, Known: new("")}

	shell(pod, "mkdir 0 2; echo old | tee 1 >2/readonly")
	shell(pod+"/0", "mkdir dir links; echo old | tee changed removed quiet gone dir/f >links/a; ln links/a links/b")
	expect.NoError(t, s.list(io.Discard, &listing))
	shell(pod+"/0", "mkdir asfile; echo box | tee changed removed new dir/late asdir >asfile/f")
	shell(pod, "echo later >1; mkdir 3; echo box >3/$(printf n%0254d 0)")

	archive := shell(t.TempDir(), `mkdir -p 0/asdir 2 3; cd 0; echo host | tee changed quiet new asfile asdir/f >../1
		cd ..; echo host | tee 2/readonly 3/$(printf n%0254d 0) >/dev/null; tar -c 0 1 2 3`)
	gone := strings.Fields("0/changed 0/quiet 0/new 0/asfile 0/removed 0/gone 0/dir 0/dir/f 0/links 2/readonly")
	call := struct {
		io.Reader
		io.Writer
	}{bytes.NewReader(archive), io.Discard}
	expect.NoError(t, s.apply(call, &apply{Gone: link.Convert[[]byte](gone), Suffix: ".conflict", Then: listing}))

	got := shell(pod+"/0", "grep -r . | LC_ALL=C sort | xargs; cat ../1 ../2/*; find . -empty")
	expect.Equal(t, "the files", string(got), "1.conflict:later asdir.conflict:box asdir/f:host asfile.conflict/f:box "+
		"asfile:host changed.conflict:box changed:host dir/late:box new.conflict:box new:host quiet:host removed:box\n"+
		"host\nhost\n")
	expect.Equal(t, "a long name's versions", string(shell(pod+"/3", "cat *.conflict n*")), "box\nhost\n")
}
