package hook

import (
	"cmp"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"langbox/box"
	"langbox/daemon/configfile"
	"langbox/internal/hostfs"
	"langbox/internal/loose"
	"langbox/runtime/config"
)

// environ returns LangBot's variables. A LangBot that is not running is assumed to start with ours.
func (e *Environment) environ() []string {
	if e.Process != nil {
		return e.Process.env
	}
	return os.Environ()
}

// boxSection returns the `box` section of LangBot's config.yaml, or nil if there is none to read.
// LangBot reads the file from its working directory.
func (e *Environment) boxSection() (sections config.Sections) {
	dirs := []string{filepath.Dir(e.prefix()), "."}
	if e.Process != nil {
		dirs = []string{e.Process.dir}
	}
	for _, dir := range dirs {
		if path := dir + "/data/config.yaml"; isRegular(path) {
			_ = hostfs.As(e.Owner, func() (err error) { // LangBot reports a bad file itself.
				sections, _, err = configfile.LoadLangBot(path, e.environ())
				return err
			})
			break
		}
	}
	return sections
}

// A Bypass is a setting that keeps LangBot from starting the hook.
type Bypass struct {
	Reason   string   // with the fix
	Endpoint *url.URL // the HTTP address of box.runtime.endpoint, if that is the reason
}

// Bypass follows LangBot's own choice of a runtime. It returns nil if LangBot starts its runtime as a child.
func (e *Environment) Bypass() *Bypass {
	const useEndpoint = "set box.runtime.endpoint to a langbox daemon " +
		"(see \"Control over WebSocket\" on the Install page)"
	var runtime struct{ Endpoint loose.String }
	enabled, sections := loose.Bool(true), e.boxSection()
	_ = loose.Decode(sections["enabled"], &enabled) // A bad value keeps the default.
	_ = loose.Decode(sections["runtime"], &runtime)
	root := ""
	if e.Process != nil {
		root = fmt.Sprintf("/proc/%d/root", e.Process.PID)
	}

	endpoint := strings.TrimSpace(cmp.Or(box.Getenv(e.environ(), "BOX__RUNTIME__ENDPOINT"), string(runtime.Endpoint)))
	switch {
	case !bool(enabled):
		return &Bypass{Reason: "box.enabled is false: set it to true in data/config.yaml"}
	case endpoint != "":
		return &Bypass{
			Reason:   "box.runtime.endpoint is set: clear it in data/config.yaml, and unset BOX__RUNTIME__ENDPOINT",
			Endpoint: httpAddress(endpoint),
		}
	case exists(root + "/.dockerenv"):
		return &Bypass{Reason: "/.dockerenv exists, so LangBot connects to the container langbot_box: " + useEndpoint}
	case box.Getenv(e.environ(), "DOCKER_ENV") == "true":
		return &Bypass{Reason: "DOCKER_ENV is true, so LangBot connects to the container langbot_box: " +
			"unset it, or " + useEndpoint}
	case e.Process != nil && slices.Contains(e.Process.args, "--standalone-box"):
		return &Bypass{Reason: "LangBot runs with --standalone-box: leave the flag out, or " + useEndpoint}
	}
	return nil
}

// httpAddress keeps only the host and port of an endpoint, with LangBot's defaults.
// It returns nil if the endpoint is not a URL.
func httpAddress(endpoint string) *url.URL {
	u, err := url.Parse(endpoint)
	if err != nil || u.Hostname() == "" {
		return nil
	}
	address := &url.URL{Scheme: strings.Replace(u.Scheme, "ws", "http", 1), Host: u.Host, Path: "/"}
	if u.Port() == "" {
		address.Host += ":5410"
	}
	return address
}
