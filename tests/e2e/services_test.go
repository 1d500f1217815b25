//go:build linux

package e2e

import (
	"fmt"
	"os"
	"testing"
	"time"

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
			../share/nginx/html/config.php share/nginx/html/config.php ../lib/systemd/system/app.service \
			../share/shop/include/db.php ../lib/shop/.env share/shop/db.yaml lib/shop.conf shop/include/db.php \
			../share/base-files/site/config.php ../share/base-files/config.php lib/agent/agent.yaml \
			../share/dpkg/site1 ../share/dpkg/site2 ../lib/shop/__pycache__/settings.cpython-311.pyc; do
			put $file hunter2
		done
		echo hunter2 >> ../share/base-files/motd; for i in $(seq 40); do put ../share/base-passwd/$i hunter2; done
		chmod 700 closed; mkdir bin planted; ln -s ../etc planted/lib

		program redis/bin/redis-cli 'echo redis-cli'; program frp/frpc 'echo frpc'
		ln -s ../redis/bin/redis-cli ../frp/frpc bin
		program node-v22/bin/node 'echo node'; program node-v22/lib/node_modules/npm/cli.js 'echo npm'
		ln -s ../lib/node_modules/npm/cli.js node-v22/bin/npm; ln -s node-v22 node; ln -s /usr/local/node/bin/npm bin
		program go/bin/go 'cat /usr/local/go/src/go'; put go/src/go go
		program cuda-12/bin/nvcc 'cat /usr/local/cuda/lib64/cuda'; put cuda-12/targets/x/lib/cuda cuda
		ln -s targets/x/lib cuda-12/lib64; ln -s cuda-12 cuda
		program maven/bin/mvn 'echo mvn'; put openssl/lib/libssl.so.3 openssl; put etc/fonts/fonts fonts
		program tools/tool-2/libexec/tool 'cat /usr/local/tools/tool-2/lib/tool'; put tools/tool-2/lib/tool tool
		mkdir tools/tool-2/bin; ln -s ../libexec/tool tools/tool-2/bin; ln -s tool-2 tools/current
		ln -s /usr/local/tools/current/bin/tool ../bin/linked-tool

		program lib/agent/agent 'echo agent'; program lib/script 'echo script'; ln -s ../lib/agent/agent ../lib/script bin
		program lib/node-18/v18/bin/node :; program lib/node-18/v18/lib/npx 'echo npx'
		ln -s ../lib/npx lib/node-18/v18/bin; ln -s ../lib/node-18/v18/bin/npx bin
		put lib/libown.so library; put lib/plugins/a.so.1 plugin; put lib/python3.11/site-packages/module.py module
		put share/fonts/font font; put ../share/python-wheels/pip.whl wheel; put ../lib/ssl/openssl-site.cnf settings`)
}

const findPasswords = `grep -rls hunter2 /usr/local /usr/etc /usr/src /usr/tomcat /usr/later \
	/usr/share/nginx /usr/lib/systemd /usr/share/shop /usr/lib/shop /usr/share/base-* /usr/share/dpkg; :`

func TestAJailSeesProgramsAndNoServicesSettings(t *testing.T) {
	for _, engine := range []string{jail.Builtin, jail.Nsjail} {
		t.Run(engine, func(t *testing.T) {
			layOutUsr(t)
			expect.Equal(t, "the readable passwords", runInJail(t, engine, nil, nil, findPasswords), "")

			const programs = `cd /usr/local; redis-cli; frpc; node/bin/node; npm; go/bin/go; cuda/bin/nvcc; maven/bin/mvn
				cat openssl/lib/libssl.so.3 etc/fonts/fonts; linked-tool
				agent; npx; script; cat lib/*.so lib/plugins/* lib/python3.11/*/module.py share/fonts/font
				cat ../share/python-wheels/pip.whl ../lib/ssl/openssl-site.cnf
				ls /usr/share/base-files/dot.profile; grep -c ^amd64 /usr/share/dpkg/cputable`
			expect.Equal(t, "the programs' output", runInJail(t, engine, nil, nil, programs),
				"redis-cli frpc node npm go cuda mvn openssl fonts tool "+
					"agent npx script library plugin module font wheel settings /usr/share/base-files/dot.profile 1")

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

			// A spare is ready by now, and only a directory deep in /usr/share changes.
			WriteFile(t, "/usr/share/dpkg/sh/"+name, "hunter2")
			d.Prints(findPasswords, "", Fields{"session_id": "new"})
		})
	}
}

// Each package that the host installs replaces /etc/ld.so.cache. The delays cover the whole start of a jail.
func TestAJailStartsWhileTheHostReplacesAFile(t *testing.T) {
	overlayOver(t, "/etc")
	cache, err := os.ReadFile("/etc/ld.so.cache")
	expect.NoError(t, err)
	d := StartDaemon(t, Setting{Engine: "builtin", Operator: "max: {spares: 0}"})
	d.Prints("true", "")
	for i := range 40 {
		WriteFile(t, "/etc/ld.so.cache~", string(cache))
		replaced := make(chan error, 1)
		time.AfterFunc(time.Duration(i)*time.Millisecond, func() {
			replaced <- os.Rename("/etc/ld.so.cache~", "/etc/ld.so.cache")
		})
		d.Prints("true", "", Fields{"session_id": fmt.Sprint(i)})
		expect.NoError(t, <-replaced)
	}
}

func TestAJailSeesWhatEachPackageManagerHasInstalled(t *testing.T) {
	for name, install := range map[string]string{
		"pacman": `mkdir -p pacman/local/a-1; printf '%s\n' %FILES% usr/share/a/ usr/share/a/data >pacman/local/a-1/files`,
		"apk":    `mkdir -p /lib/apk/db; printf '%s\n' P:a F:usr/share/a R:data >/lib/apk/db/installed`,
		"rpm": `printf '%s\n' 'Name: a' 'Version: 1' 'Release: 1' 'Summary: a' 'License: a' %description %install \
				'install -D /usr/share/a/data %{buildroot}/usr/share/a/data' %files /usr/share/a/data >a.spec
			rpmbuild --quiet -bb --define "_topdir $PWD" a.spec; rpm --dbpath $PWD/rpm --justdb --nodeps -i RPMS/*/*`,
	} {
		t.Run(name, func(t *testing.T) {
			overlayOver(t, "/usr")
			overlayOver(t, "/var/lib")
			Shell(t, `cd /var/lib; mkdir -m 755 /usr/share/a; umask 022
				echo installed >/usr/share/a/data; echo hunter2 >/usr/share/a/settings; `+install)
			got := runInJail(t, jail.Builtin, nil, nil, "cat /usr/share/a/* 2>/dev/null")
			expect.Equal(t, "what the jail reads", got, "installed")
		})
	}
}

func TestAJailKnowsTheNameOfTheTimeZone(t *testing.T) {
	overlayOver(t, "/etc")
	const script = "readlink /etc/localtime; date +%z"
	Shell(t, "ln -sf ../usr/share/zoneinfo/Asia/Shanghai /etc/localtime")
	expect.Equal(t, "a link", runInJail(t, jail.Builtin, nil, nil, script), "/usr/share/zoneinfo/Asia/Shanghai +0800")
	Shell(t, "cp --remove-destination /usr/share/zoneinfo/Asia/Tokyo /etc/localtime")
	expect.Equal(t, "a copy", runInJail(t, jail.Builtin, nil, nil, script), "+0900")
}
