//go:build linux

package e2e

import (
	"os"
	"slices"
	"strings"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func goList(t *testing.T, args ...string) []string {
	return strings.Split(Shell(t, `cd ../..; "$LANGBOX_TEST_GO" list "$@"`, args...), "\n")
}

// rows lists every package, from the top down. A package imports only from later rows.
// A name that ends in /... also stands for the packages below it, which may import each other.
var rows = [][]string{
	{"tests/..."},
	{"cmd/langbox/...", "cmd/langbox-agent"},
	{"daemon/..."},
	{"rpc/..."},
	{"runtime/...", "jail", "oci/containerd", "hostexec", "remote/..."},
	{"oci/local"},
	{"oci"},
	{"systemd"},
	{"cgroups", "quota", "box/boxtest"},
	{"internal/..."},
	{"box"},
}

// runtimeRows is the same for the inside of runtime.
var runtimeRows = [][]string{
	{"runtime"},
	{"runtime/readiness"},
	{"runtime/session/..."},
	{"runtime/server"},
	{"runtime/provision/...", "runtime/backends", "runtime/admission/capacity"},
	{"runtime/admission/policy", "runtime/audit/..."},
	{"runtime/skills"},
	{"runtime/owner"},
	{"runtime/admission", "runtime/files/...", "runtime/relay"},
	{"runtime/config"},
}

// findRow returns the row of a package and the name that stands for it there. The row is -1 if there is none.
func findRow(rows [][]string, pkg string) (int, string) {
	for row, names := range rows {
		for _, name := range names {
			if tree, ok := strings.CutSuffix(name, "/..."); pkg == tree || ok && strings.HasPrefix(pkg, tree+"/") {
				return row, name
			}
		}
	}
	return -1, ""
}

func TestEveryPackageImportsOnlyFromLowerRows(t *testing.T) {
	for pattern, rows := range map[string][][]string{"./...": rows, "./runtime/...": runtimeRows} {
		for _, line := range goList(t, "-f", `{{.ImportPath}} {{join .Imports " "}}`, pattern) {
			words := strings.Fields(line)
			pkg := strings.TrimPrefix(words[0], "langbox/")
			row, name := findRow(rows, pkg)
			if row < 0 {
				t.Errorf("%s is in no row", pkg)
			}
			for _, imported := range words[1:] {
				imported, ours := strings.CutPrefix(imported, "langbox/")
				if other, otherName := findRow(rows, imported); ours && other >= 0 && other <= row && otherName != name {
					t.Errorf("%s imports %s, which is not in a lower row", pkg, imported)
				}
			}
		}
	}
}

func TestHeavyDependenciesStayWhereTheyBelong(t *testing.T) {
	backends := []string{"langbox/jail", "langbox/hostexec", "langbox/oci", "langbox/cgroups", "langbox/quota", "langbox/systemd", "langbox/remote"}
	for pattern, prefixes := range map[string][]string{
		"./runtime/...":       backends,
		"./rpc/...":           backends,
		"./oci":               {"github.com/containerd/containerd"},
		"./remote/e2b":        {"langbox/oci", "langbox/cgroups", "langbox/remote/e2btest", "github.com/"},
		"./remote/kubernetes": {"k8s.io/", "github.com/containerd/containerd"},
		"./cmd/langbox-agent": {"langbox/runtime", "langbox/rpc", "langbox/oci", "github.com/containerd/", "google.golang.org/", "net/http"},
	} {
		for _, dependency := range goList(t, "-f", `{{join .Deps "\n"}}`, pattern) {
			if slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(dependency, prefix) }) {
				t.Errorf("%s depends on %s", pattern, dependency)
			}
		}
	}
}

// box.Local is not the name of a backend. It asks the runtime to choose one.
// Package config only reads the names that LangBot sends.
func TestTheRuntimeNamesNoBackend(t *testing.T) {
	found := Shell(t, `cd ../..; grep -rnE --include='*.go' --exclude='*_test.go' --exclude-dir=config \
		'box\.(Docker|Nsjail|Host|E2B)\b' runtime || [ $? = 1 ]`)
	expect.Equal(t, "the lines that name a family", found, "")
}

// `go get` raises this line when a dependency asks for a patch release, which users and images may not have.
func TestEveryPatchReleaseOfGoCanBuild(t *testing.T) {
	version := goList(t, "-m", "-f", "{{.GoVersion}}")[0]
	expect.Equal(t, "go "+version+" is a first release", strings.HasSuffix(version, ".0"), true)
}

func TestEveryDirectDependencyHasItsReasonInTheManual(t *testing.T) {
	manual, err := os.ReadFile("../../docs/develop.md")
	expect.NoError(t, err)
	modules, err := os.ReadFile("../../go.mod")
	expect.NoError(t, err)
	for line := range strings.Lines(string(modules)) {
		if strings.HasPrefix(line, "\t") && !strings.Contains(line, "// indirect") {
			if module := strings.Fields(line)[0]; !strings.Contains(string(manual), "`"+module+"`") {
				t.Errorf("docs/develop.md does not list %s", module)
			}
		}
	}
}
