//go:build linux

package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// javaClient prints a page. It is run from its source.
const javaClient = `class Get {
	public static void main(String[] args) throws Exception {
		var connection = new java.net.URL(args[0]).openConnection();
		if (args.length > 1) connection.setRequestProperty("Authorization", "Bearer " + args[1]);
		connection.getInputStream().transferTo(System.out);
	}
}`

// TestCommonClients uses one tree of Debian as the jail's host, and as the only layer of the container's image.
func TestCommonClients(t *testing.T) {
	tree := os.Getenv("LANGBOX_TEST_CLIENTS")
	if tree == "" {
		t.Skip("run `make test-programs`")
	}
	t.Run("builtin", func(t *testing.T) {
		runClients(t, Setting{Engine: "builtin", Wrapper: []string{"unshare", "-m", "sh", "-ec",
			`mount -n --bind /etc/resolv.conf "$0/etc/resolv.conf"; mount -n --rbind "$0/etc" /etc
			mount -n --bind -o ro "$0/var/lib/dpkg" /var/lib/dpkg; mount -n --bind -o ro "$0/usr" /usr; exec "$@"`, tree}})
	})
	t.Run("containerd", func(t *testing.T) {
		c := NewContainerd(t)
		t.Cleanup(c.Destroy)
		c.Load(t, ShellOnly(t).DockerArchive(t, box.DefaultImage))
		layers, _ := filepath.Glob(c.Dir + "/root/*.overlayfs/snapshots/*/fs")
		expect.Equal(t, "the unpacked layers", len(layers), 1)
		mountOver(t, layers[0], "--bind", "-o", "ro", tree)
		runClients(t, Setting{Engine: "containerd", Socket: c.Socket})
	})
}

func runClients(t *testing.T, s Setting) {
	server := NewPackageServer(t, 1, 1000)
	api := serveSecret(t, server.Internet)
	s = server.Setting(api.setting(s, ""))
	s.Operator = strings.Replace(s.Operator, "packages: {", "packages: {offline: true, ", 1)
	d := StartDaemon(t, s)
	d.Create(InSession("files"))
	WriteFile(t, d.Workspace+"/Get.java", javaClient)
	WriteFile(t, d.Workspace+"/ca.pem", server.Authority)
	WriteFile(t, d.Workspace+"/rc/.npmrc", "cafile=/workspace/ca.pem")
	WriteFile(t, d.Workspace+"/rc/.yarnrc.yml", "httpsCaFilePath: /workspace/ca.pem")

	const (
		project = "mkdir /tmp/app; cd /tmp/app; echo {} >package.json; "
		hello   = " @test/hello >&2 && node node_modules/@test/hello/hello.js"
		apt     = "/usr/lib/apt/apt-helper download-file "
		page    = "https://" + IndexHost + "/simple/lib0/"
		ownCA   = project + "cp /workspace/rc/.* . 2>/dev/null; "
	)
	for _, p := range []program{
		{"wget", `wget -qO- --header "Authorization: Bearer $TOKEN" ` + API, "welcome"},
		{"wget at the index", "wget -qO- " + page + " | grep -c whl", "1"},
		{"apt", apt + `"https://me:$TOKEN@api.example.test/" /tmp/page >&2 && cat /tmp/page`, "welcome"},
		{"apt at the index", apt + page + " /tmp/page >&2 && grep -c whl /tmp/page", "1"},
		{"Java", "java Get.java " + API + " $TOKEN 2>&1", "welcome"},
		{"Java at the index", "java Get.java " + page + " | grep -c whl", "1"},
		{"Java with the host's authority", "java Get.java " + otherSite, "hello"},
		{"pnpm", project + "pnpm add" + hello, "hello from npm"},
		{"yarn 1", project + "yarn add" + hello, "hello from npm"},
		{"yarn 4", project + "yarn4 add @test/hello >&2 && yarn4 run hello", "hello from npm"},
		{"bun", project + "bun add" + hello, "hello from npm"},
		{"pnpm with its own authority", ownCA + "pnpm add" + hello, "hello from npm"},
		{"yarn 1 with its own authority", ownCA + "yarn add" + hello, "hello from npm"},
		{"yarn 4 with its own authority", ownCA + "yarn4 add @test/hello >&2 && yarn4 run hello", "hello from npm"},
		{"bun with its own authority", ownCA + "bun add" + hello, "hello from npm"},
	} {
		t.Run(p.name, func(t *testing.T) {
			d := *d
			d.TB = t
			defer d.Must("box_delete_session", Fields{"session_id": "s"}, nil)
			session := Fields{"network": "on", "read_only_rootfs": !strings.HasPrefix(p.name, "apt")}
			if strings.HasSuffix(p.name, "at the index") { // Online, only an installer meets the gateway there.
				session["network"] = "off"
			}
			server.Asked()
			d.Prints("rm -rf ~/.cache ~/.bun ~/.yarn ~/.local/share/pnpm; "+p.script, p.want, session)
			wentAround := strings.Contains(server.Asked(), HelloArchive+"*")
			expect.Equal(t, "the download went around the cache", wentAround, strings.HasSuffix(p.name, "own authority"))
		})
	}

	// A project's own registry wins over the mirror. That registry has no packages.
	const own = "https://" + FilesHost
	for _, script := range []string{
		"echo registry=" + own + " >.npmrc; pnpm add none",
		"echo registry=" + own + " >.npmrc; yarn add none",
		"echo npmRegistryServer: " + own + " >.yarnrc.yml; yarn4 add none",
		"bun add --registry " + own + " none",
	} {
		server.Asked()
		d.Exec("rm -rf /tmp/app; "+project+script, PlainOnline)
		expect.Mentions(t, script+": "+server.Asked(), own+"/none")
	}
}
