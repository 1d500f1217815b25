//go:build linux

// Package vm runs the guest tests of package tests under real systemd and cgroup v2.
package vm

import (
	"cmp"
	"os"
	"os/exec"
	"strings"
	"testing"
)

// guestTests are those made for the VM, and the others that need no Python and have a path of their own on v2.
const guestTests = "^Test(Guest|Packaged|AKilledDaemon|LimitsThatCannotHold|LocalNever)"

const buildKit = `
	chmod 755 "$1"
	cp guest.sh "$1"
	printf %s "$2" > "$1/pattern"
	make -s -C ../.. manual
	for version in 1 2; do
		make -s -C ../.. package OUT="$1/langbox" DIST="$1/deb" FORMATS=deb PACKAGE_VERSION=$version
	done
	CGO_ENABLED=0 go test -c -tags guest -o "$1/tests" ..
	if nsjail=$(command -v nsjail); then
		mkdir "$1/lib"
		cp "$nsjail" "$1"
		cp $(ldd "$nsjail" | awk '$3 ~ "^/" { print $3 }') "$1/lib"
	fi`

func TestInVM(t *testing.T) {
	kit := t.TempDir()
	pattern := cmp.Or(os.Getenv("LANGBOX_TEST_GUEST"), guestTests)
	if output, err := exec.Command("sh", "-ec", buildKit, "sh", kit, pattern).CombinedOutput(); err != nil {
		t.Fatalf("build the kit: %v\n%s", err, output)
	}
	output, err := exec.Command("./vmrun", kit).CombinedOutput()
	t.Logf("the guest's output:\n%s", output)
	if err != nil || !strings.Contains(string(output), "--- PASS: Test") {
		t.Errorf("the guest's tests did not pass: %v", err)
	}
}
