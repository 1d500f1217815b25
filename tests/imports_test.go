//go:build linux

package tests

import (
	"os"
	"slices"
	"strings"
	"testing"

	"langbox/internal/expect"
)

func goList(t *testing.T, args ...string) []string {
	return strings.Split(shell(t, `cd ..; "$LANGBOX_TEST_GO" list "$@"`, args...), "\n")
}

func TestImportsPointOneWay(t *testing.T) {
	backends := []string{"langbox/jail", "langbox/hostexec", "langbox/oci", "langbox/cgroups", "langbox/systemd", "langbox/oci/local", "langbox/remote"}
	above := []string{"langbox/runtime", "langbox/rpc", "langbox/cmd"}
	forbidden := map[string][]string{
		"./box":               {"langbox/"},
		"./runtime/...":       append(backends, "langbox/rpc", "langbox/cmd"),
		"./rpc/...":           append(backends, "langbox/cmd"),
		"./oci":               append(above, "github.com/containerd/"),
		"./oci/containerd":    above,
		"./jail":              above,
		"./remote":            append(above, "langbox/oci", "langbox/cgroups", "langbox/oci/local", "langbox/internal/config", "langbox/remote/e2btest", "github.com/"),
		"./hostexec":          above,
		"./cmd/langbox-agent": append(above, "github.com/containerd/", "google.golang.org/", "net/http", "langbox/oci"),
	}
	for pattern, prefixes := range forbidden {
		for _, dependency := range goList(t, "-f", `{{join .Deps "\n"}}`, pattern) {
			if slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(dependency, prefix) }) {
				t.Errorf("%s depends on %s", pattern, dependency)
			}
		}
	}
}

func TestEveryDirectDependencyHasItsReasonInTheManual(t *testing.T) {
	manual, err := os.ReadFile("../docs/develop.md")
	expect.NoError(t, err)
	modules, err := os.ReadFile("../go.mod")
	expect.NoError(t, err)
	for line := range strings.Lines(string(modules)) {
		if strings.HasPrefix(line, "\t") && !strings.Contains(line, "// indirect") {
			if module := strings.Fields(line)[0]; !strings.Contains(string(manual), "`"+module+"`") {
				t.Errorf("docs/develop.md does not list %s", module)
			}
		}
	}
}
