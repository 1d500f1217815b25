//go:build linux && guest

package vm

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"langbox/internal/expect"
	"langbox/internal/proc"
	. "langbox/tests/harness"
)

func needWholeLangBot(t *testing.T) {
	if !Exists(Kit("langbot.yaml")) {
		t.Skip("LANGBOX_TEST_LANGBOT is not set")
	}
}

const removeLangBotsData = "find data -mindepth 1 -maxdepth 1 ! -name box -exec rm -r {} +; rm -rf data/box/*"

// startWholeLangBot replaces the stand-in for LangBot.
func startWholeLangBot(t *testing.T) *LangBot {
	compose(t, `docker compose -f docker-compose.yaml -f docker-compose.override.yaml -f "$1" up -d`, Kit("langbot.yaml"))
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(compose(t, "docker compose logs --tail 100 2>&1 | cut -c-400"))
		}
	})
	for deadline := time.Now().Add(15 * time.Minute); !proc.Await(time.Minute, langBotAnswers); {
		t.Log(compose(t, "docker logs --tail 1 langbot 2>&1")) // A silent guest is stopped.
		if time.Now().After(deadline) {
			t.Fatal("LangBot does not answer")
		}
	}
	return SetUpLangBot(t, "172.17.0.1")
}

func langBotAnswers() bool {
	time.Sleep(3 * time.Second)
	response, err := http.Get("http://" + LangBotAddress + "/healthz") //nolint:noctx // The caller has a deadline.
	return err == nil && response.Body.Close() == nil
}

func testComposeOnTheHostWithAWholeLangBot(t *testing.T) {
	needWholeLangBot(t)
	// A daemon serves only one instance of LangBot. Sessions outlive it, unless their slice stops too.
	compose(t, "systemctl stop langbox.service langbox.slice; "+removeLangBotsData)
	startWholeLangBot(t).ExpectChatsToBePrivate(hostRoot + "/default")
}

// lastingScope gives the same session id to a chat that is opened again.
const lastingScope = "lasting"

func testComposeWithAWholeLangBot(t *testing.T) {
	needWholeLangBot(t)
	compose(t, "docker compose --profile box down; rm docker-compose.override.yaml; "+removeLangBotsData+`
		! command -v langbox || systemctl disable --now langbox-tcp.socket langbox.socket langbox.service`)
	followManual(t, "LangBot in Docker Compose")
	l := startWholeLangBot(t)
	l.ExpectChatsToBePrivate(hostRoot + "/default")
	Shell(t, "docker exec langbot_box langbox doctor")

	const install = `cd /tmp; mkdir kept-1.dist-info; echo 'print("imported")' >kept.py; cd kept-1.dist-info
		printf 'Metadata-Version: 2.1\nName: kept\nVersion: 1\n' >METADATA; echo Wheel-Version: 1.0 >WHEEL; touch RECORD
		cd ..; python -m zipfile -c kept-1-py3-none-any.whl kept.py kept-1.dist-info; pip install --no-index *.whl`
	l = l.NewChat(lastingScope)
	expect.Mentions(t, l.Use("exec", Fields{"command": install, "timeout_sec": 120}), "Successfully installed")

	compose(t, "docker compose up -d --force-recreate --no-deps langbot_box")
	logged := func(text string) int { return strings.Count(Shell(t, "sleep 2; docker logs langbot"), text) }
	expect.Eventually(t, "LangBot has reconnected", func() bool { return logged("Box runtime reconnected") > 0 })
	expectPackageToImport(l)
	expect.Equal(t, "the failures of the reconnect loop", logged("reload_skills"), 0)
	WriteFile(t, Kit("reboot"), "") // for guest.sh
}

func expectPackageToImport(l *LangBot) {
	expect.Mentions(l, l.Use("exec", Fields{"command": "python -c 'import kept'"}), `"stdout": "imported"`)
}

func TestComposeAfterAReboot(t *testing.T) {
	needGuest(t)
	needWholeLangBot(t)
	expectPackageToImport(startWholeLangBot(t).NewChat(lastingScope))
}
