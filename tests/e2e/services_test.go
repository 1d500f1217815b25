//go:build linux

package e2e

import (
	"testing"

	"langbox/internal/expect"
	"langbox/jail"
	. "langbox/tests/harness"
)

// layOutUsr fills /usr with services, whose files hold the word hunter2, and with programs that print their names.
func layOutUsr(t *testing.T) {
	overlayOver(t, "/usr")
	mountOver(t, "/usr/local", "--bind", Scratch(t))
	Shell(t, `cd /usr/local; umask 022; chmod 755 .
		put() { mkdir -p "$(dirname "$1")"; echo "$2" > "$1"; }
		program() { put "$1" "$2"; chmod 755 "$1"; }
		for file in etc/npmrc etc/redis/redis.conf var/lib/db src/app/.env ../etc/npmrc ../src/app/.env notes.txt \
			nginx/conf/nginx.conf nginx/html/config.php mysql/data/user.ibd mysql/my.cnf redis/bin/redis.conf \
			frp/frps.toml node-v22/etc/npmrc maven/conf/settings.xml closed/lib/key ../tomcat/conf/server.xml \
			../share/nginx/html/config.php share/nginx/html/config.php ../lib/systemd/system/app.service; do
			put $file hunter2
		done
		chmod 700 closed; mkdir bin planted; ln -s ../etc planted/lib

		program redis/bin/redis-cli 'echo redis-cli'; program frp/frpc 'echo frpc'
		ln -s ../redis/bin/redis-cli ../frp/frpc bin
		program node-v22/bin/node 'echo node'; program node-v22/lib/node_modules/npm/cli.js 'echo npm'
		ln -s ../lib/node_modules/npm/cli.js node-v22/bin/npm; ln -s node-v22 node; ln -s /usr/local/node/bin/npm bin
		program go/bin/go 'cat /usr/local/go/src/go'; put go/src/go go
		program cuda-12/bin/nvcc 'cat /usr/local/cuda/lib64/cuda'; put cuda-12/targets/x/lib/cuda cuda
		ln -s targets/x/lib cuda-12/lib64; ln -s cuda-12 cuda
		program maven/bin/mvn 'echo mvn'; put openssl/lib/openssl openssl; put etc/fonts/fonts fonts
		program tools/tool-2/libexec/tool 'cat /usr/local/tools/tool-2/lib/tool'; put tools/tool-2/lib/tool tool
		mkdir tools/tool-2/bin; ln -s ../libexec/tool tools/tool-2/bin; ln -s tool-2 tools/current
		ln -s /usr/local/tools/current/bin/tool ../bin/linked-tool`)
}

const findPasswords = `grep -rls hunter2 /usr/local /usr/etc /usr/src /usr/tomcat /usr/later \
	/usr/share/nginx /usr/lib/systemd; :`

func TestAJailSeesProgramsAndNoServicesSettings(t *testing.T) {
	for _, engine := range []string{jail.Builtin, jail.Nsjail} {
		t.Run(engine, func(t *testing.T) {
			layOutUsr(t)
			expect.Equal(t, "the readable passwords", runInJail(t, engine, nil, nil, findPasswords), "")

			const programs = `cd /usr/local; redis-cli; frpc; node/bin/node; npm; go/bin/go; cuda/bin/nvcc; maven/bin/mvn
				cat openssl/lib/openssl etc/fonts/fonts; linked-tool`
			expect.Equal(t, "the programs' output", runInJail(t, engine, nil, nil, programs),
				"redis-cli frpc node npm go cuda mvn openssl fonts tool")

			added := []string{"/usr/local/etc/npmrc", "/usr/local/node", "/usr/share/nginx"}
			got := runInJail(t, engine, added, nil, "node; ("+findPasswords+") | sort")
			expect.Equal(t, "what jail.read_only_paths adds", got,
				"node /usr/local/etc/npmrc /usr/local/node-v22/etc/npmrc /usr/share/nginx/html/config.php")
		})
	}
}

func TestAJailDoesNotSeeAServiceThatIsInstalledLater(t *testing.T) {
	layOutUsr(t)
	settings := map[string]Setting{"root": {Engine: "builtin"}, "user": {Engine: "builtin", Daemon: &Stranger}}
	for name, s := range settings {
		t.Run(name, func(t *testing.T) {
			d := StartDaemon(t, s)
			d.Prints("npm", "npm")
			Shell(t, `umask 022; for dir in /usr/later/$1 /usr/local/$1/conf /usr/local/etc/$1 /usr/local/go/$1; do
				mkdir -p $dir; echo hunter2 > $dir/settings; done`, name)
			d.Prints(findPasswords, "")
		})
	}
}
