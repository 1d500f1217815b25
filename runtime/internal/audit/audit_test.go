package audit

import (
	"strings"
	"testing"

	"langbox/internal/expect"
)

func TestOnlyAPlainFirstWordIsRecorded(t *testing.T) {
	for command, want := range map[string]string{
		"curl -H 'Authorization: x'": "curl", "/usr/bin/python3.11": "/usr/bin/python3.11", "ls|wc": "ls", "make\nmake test": "make",
		"KEY=secret run": "", "https://me:secret@host": "", "'quoted secret'": "", strings.Repeat("a", 65): "", "": "",
	} {
		expect.Equal(t, command, ProgramName(command), want)
	}
}
