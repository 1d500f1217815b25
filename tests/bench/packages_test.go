//go:build linux

package bench

import (
	"fmt"
	"maps"
	"strconv"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// BenchmarkPackages starts a program of 40 packages and 24 MB in a new session. The floor is the same start with an empty cache, over a link of 2 MB/s.
func BenchmarkPackages(b *testing.B) {
	server := NewPackageServer(b, 40, 600_000)
	Shell(b, "tc -n outside qdisc add dev far root tbf rate 2mbps burst 64kb latency 200ms")
	for script, want := range map[string]string{Npx: "hello from npm", Uvx: "hello from pip"} {
		// These are LangBot's defaults. Node sizes its heap by the limit.
		for kind, memoryMB := range map[string]int{"command": 512, "MCP": 1536} {
			b.Run(script[:3]+"/"+kind, func(b *testing.B) {
				d := StartDaemon(b, server.Setting(Setting{Engine: "builtin"}))
				d.Create(PlainOnline)
				prefix, sessions := d.CopyInstallers(), 0
				start := func() {
					sessions++
					d.Prints(prefix+script, want, InSession(strconv.Itoa(sessions)), Fields{"memory_mb": memoryMB})
				}
				start()
				beside(b, start, func() {
					Shell(b, `rm -r "$1"/state/packages`, d.Dir)
					start()
				})
			})
		}
	}
}

// BenchmarkGatewayMemory reports the daemon's peak resident memory, after sessions have installed packages and called an API.
// The floor is a daemon with no handlers, whose sessions do the same through its gateway.
func BenchmarkGatewayMemory(b *testing.B) {
	server := NewPackageServer(b, 40, 600_000)
	key := Scratch(b) + "/key"
	WriteFile(b, key, SecretValue)
	peak := func(s Setting, env Fields) float64 {
		d := StartDaemon(b, s)
		defer d.Stop()
		d.Create()
		prefix := d.CopyInstallers()
		WriteFile(b, d.Workspace+"/ca.pem", server.Authority)
		proc := fmt.Sprint("/proc/", d.Process.Process.Pid)
		WriteFile(b, proc+"/clear_refs", "5") // The peak of the daemon's start must not hide any growth.
		for _, session := range []string{"first", "second"} {
			d.Prints(prefix+Npx+" && "+Uvx+" && "+WithSecret+API+"/bytes/100000000 | wc -c", "hello from npm\nhello from pip\n100000000", InSession(session), Fields{"env": env})
		}
		kilobytes, err := strconv.ParseFloat(Shell(b, `awk '/^VmHWM/ { print $2 }' $1/status`, proc), 64)
		expect.NoError(b, err)
		return kilobytes / 1024
	}
	var own, floor float64
	for b.Loop() {
		own = max(own, peak(server.Setting(Setting{Engine: "builtin", Operator: "secrets: [{env: TOKEN, file: " + key + ", hosts: api.example.test}]"}), nil))
		direct := Fields{"NPM_CONFIG_REGISTRY": "https://" + NpmHost, "UV_DEFAULT_INDEX": "https://" + IndexHost + "/simple", "UV_INSECURE_HOST": IndexHost + " " + FilesHost}
		maps.Copy(direct, Online["env"].(Fields))
		floor = max(floor, peak(Setting{Engine: "builtin"}, direct))
	}
	b.ReportMetric(own, "MB")
	b.ReportMetric(floor, "floor-MB")
}
