//go:build linux

package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// recordedHosts returns the hosts of each audit record that has any, and whose line matches a pattern.
func recordedHosts(d *Daemon, pattern string) (all []box.Hosts) {
	for _, found := range regexp.MustCompile(pattern+`.* hosts=(".*")`).FindAllStringSubmatch(d.Logged(), -1) {
		text, err := strconv.Unquote(found[len(found)-1])
		expect.NoError(d, err)
		var hosts box.Hosts
		expect.NoError(d, json.Unmarshal([]byte(text), &hosts))
		all = append(all, hosts)
	}
	return all
}

// listedHosts returns the table of `langbox hosts`.
func listedHosts(t *testing.T, site Site, name string) box.Hosts {
	hosts, output := box.Hosts{}, site.Says(Superuser, "hosts", name)
	for _, line := range strings.Split(strings.TrimSpace(output), "\n")[1:] {
		var host string
		var row box.Traffic
		if _, err := fmt.Sscan(line, &host, &row.Sent, &row.Received, &row.Refused); err != nil {
			t.Fatalf("hosts printed %s", output)
		}
		hosts[host] = row
	}
	return hosts
}

func namesOf(hosts box.Hosts) string { return strings.Join(slices.Sorted(maps.Keys(hosts)), " ") }

func startOnlineService(t *testing.T, s Setting) (*Daemon, Site) {
	d, site := startService(t, s)
	d.Connect()
	d.Must("box_init", Fields{"backend": s.Backend(), "local": Fields{"host_root": d.Dir + "/box"}}, nil)
	return d, site
}

func TestACommandsRecordNamesItsHosts(t *testing.T) {
	server := newSecretServer(t)
	ForEach(t, []Setting{{Engine: "builtin"}, {Engine: "containerd"}}, func(t *testing.T, s Setting) {
		s.Operator = "network: {deny: [other.test, '*:81']}"
		d, site := startOnlineService(t, server.setting(s, ""))
		d.Exec("true", PlainOnline)
		got := d.Exec(`curl -so /dev/null -w '%{size_request} %{size_header}' www.example.test/bytes/300000
			head -c 100000 /dev/zero | `+WithSecret+"-T - -o /dev/null "+API+`/copy
			curl other.test; curl www.example.test:81; curl www.example.test:82
			node -e "require('dns').resolveSrv('db.corp.test', () => {})"`, PlainOnline)
		var request, header int64
		_, err := fmt.Sscan(got.Stdout, &request, &header)
		expect.NoError(t, err)

		records := recordedHosts(d, "msg=command")
		expect.Equal(t, "the records with hosts", len(records), 1)
		hosts := records[0]
		expect.Equal(t, "the hosts", namesOf(hosts),
			"api.example.test:443 db.corp.test other.test www.example.test:80 www.example.test:81 www.example.test:82")
		expect.Equal(t, "a download", hosts["www.example.test:80"], box.Traffic{Sent: request, Received: header + 300000})
		expect.Equal(t, "a refused connection", hosts["www.example.test:81"], box.Traffic{Refused: 1})
		expect.Equal(t, "a name is refused", hosts["other.test"].Refused > 0, true)
		api := hosts["api.example.test:443"]
		if min(api.Sent, api.Received) < 100000 || max(api.Sent, api.Received) > 110000 {
			t.Errorf("an echo of 100000 bytes counts as %+v", api)
		}

		d.Exec("curl wiki.corp.test", PlainOnline, Fields{"session_id": "neighbour"})
		d.Must("box_delete_session", Fields{"session_id": "s"}, nil)
		expect.Equal(t, "the list of a session that has ended", namesOf(listedHosts(t, site, "s")), namesOf(hosts))
		expect.Mentions(t, site.Says(Superuser, "hosts"), "wiki.corp.test:80", "neighbour", "other.test")
		expectNone(t, site.Says(Bob, "hosts")+site.Says(Bob, "hosts", "s"), ".test")
	})
}

func TestTheTrafficOfBackgroundProcessesIsRecorded(t *testing.T) {
	NewInternet(t)
	d, site := startOnlineService(t, Setting{Engine: "builtin"})
	// One connection outlasts its command, and another starts after it.
	d.Exec(`python3 -c "
import os, socket, time, urllib.request as u
held = socket.create_connection(('www.example.test', 80))
held.sendall(b'GET / HTTP/1.1\r\nHost: x\r\n\r\n'); held.recv(999); open('ready', 'w')
while not os.path.exists('go'): time.sleep(0.02)
held.sendall(b'GET /bytes/50000 HTTP/1.0\r\n\r\n'); held.makefile().read()
u.urlopen('http://other.test').read(); open('done', 'w')" >/dev/null 2>&1 & `+awaits("ready"), PlainOnline)
	d.Exec("touch go; "+awaits("done")+"curl wiki.corp.test", PlainOnline)
	listed := listedHosts(t, site, "s")
	d.End(syscall.SIGINT)

	commands, background := recordedHosts(d, "msg=command"), recordedHosts(d, "msg=network")
	expect.Equal(t, "the records", []int{len(commands), len(background)}, []int{2, 1})
	expect.Equal(t, "their hosts", []string{namesOf(commands[0]), namesOf(commands[1]), namesOf(background[0])},
		[]string{"www.example.test:80", "wiki.corp.test:80", "other.test:80 www.example.test:80"})
	expect.Equal(t, "the late bytes are in the background", background[0]["www.example.test:80"].Received > 50000, true)
	var sum box.Hosts
	for _, hosts := range append(commands, background...) {
		for host, traffic := range hosts {
			sum.Add(host, traffic)
		}
	}
	expect.Equal(t, "the sum of the records", sum, listed)
}

func TestARecordNamesABoundedNumberOfHosts(t *testing.T) {
	NewInternet(t)
	d, site := startOnlineService(t, Setting{Engine: "builtin", Operator: "network: {deny: ['*']}"})
	d.Exec("curl -s 'http://"+PublicAddr+":[1-200]'", PlainOnline)
	for _, hosts := range []box.Hosts{recordedHosts(d, "msg=command")[0], listedHosts(t, site, "s")} {
		expect.Equal(t, "the rows", len(hosts), box.MaxHosts+1)
		expect.Equal(t, "the rest", hosts["(others)"], box.Traffic{Refused: 200 - box.MaxHosts})
	}
}
