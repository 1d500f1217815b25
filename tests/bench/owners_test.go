//go:build linux

package bench

import (
	"bufio"
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// sdkImports are the parts of the standard library that Python's MCP SDK loads. The SDK itself takes longer still.
const sdkImports = "asyncio argparse concurrent.futures dataclasses decimal email.message fractions http.client " +
	"http.cookiejar importlib.metadata inspect ipaddress logging mimetypes ssl tempfile typing " +
	"urllib.request uuid zoneinfo"

// BenchmarkServerStart is a later start of a uvx server, until it has listed its tools.
// The floor is the installed program, run directly on the host. The server's memory includes the agent.
func BenchmarkServerStart(b *testing.B) {
	index := NewPackageServer(b, 0, 0)
	index.PublishServers("1.0.0")
	for name, imports := range map[string]string{"bare": "", "sdk": sdkImports} {
		b.Run(name, func(b *testing.B) {
			d := StartDaemon(b, index.Setting(Setting{Engine: "builtin"}))
			launchers, argv := d.Launchers(), []string{"/opt/tools/bin/uvx", "py-server"}
			inSandbox := func() { d.StartServer("py", argv, Fields{"env": Fields{"IMPORT": imports}}, launchers).Initialize() }
			inSandbox()
			programs, _ := filepath.Glob(d.Dir + "/box/default/servers/*/*/server/install/bin/py-server")
			expect.Equal(b, "the installed programs", len(programs), 1)

			var direct *exec.Cmd
			stop := func() {
				_ = d.Call("box_stop_managed_process", Fields{"session_id": "mcp-shared", "process_id": "py"}, nil)
				if direct != nil {
					_, _, direct = direct.Process.Kill(), direct.Wait(), nil
				}
				time.Sleep(pause)
			}
			defer stop()
			besideEach(b, stop, inSandbox, func() { direct = startDirectly(b, programs[0], imports) })

			floor := memoryOf(ProcessesWith("/bin/py-server"))
			stop()
			others := memoryOf(ProcessesWith("agent\x00")) / float64(len(ProcessesWith("agent\x00")))
			inSandbox()
			b.ReportMetric(floor, "floor-MB")
			b.ReportMetric(memoryOf(ProcessesWith("/bin/py-server"))+others, "MB")
		})
	}
}

func startDirectly(b *testing.B, program, imports string) *exec.Cmd {
	server := exec.Command(program)
	server.Env = []string{"PATH=/usr/bin:/bin", "IMPORT=" + imports}
	stdin, err := server.StdinPipe()
	expect.NoError(b, err)
	stdout, err := server.StdoutPipe()
	expect.NoError(b, err)
	expect.NoError(b, server.Start())

	answers := bufio.NewScanner(stdout)
	fmt.Fprintln(stdin, `{"id":1,"method":"initialize"}`)
	expect.Equal(b, "the first answer", answers.Scan(), true)
	fmt.Fprintln(stdin, `{"method":"notifications/initialized"}`+"\n"+`{"id":2,"method":"tools/list"}`)
	expect.Equal(b, "the second answer", answers.Scan(), true)
	return server
}

// firstOfAChat runs a command in a new chat each time.
func firstOfAChat(d *Daemon, more Fields) func() {
	d.Must("box_init", Fields{"limits": Fields{"max_sessions": 5000}}, nil)
	chats := 0
	start := func() {
		chats++
		d.Prints("true", "", d.Chat(fmt.Sprint("person_", chats)), more)
	}
	start()
	return start
}

// withStoredChats returns a daemon that has started with that many chats on its disk, each with a file.
func withStoredChats(b *testing.B, count int) *Daemon {
	d := StartDaemon(b, Setting{Engine: "builtin"})
	d.Prints("touch file ~/file", "", d.Chat("stored"))
	d.Stop()
	for i := range count {
		dir := filepath.Dir(d.ChatWorkspace(fmt.Sprint("group_", i)))
		for _, name := range []string{"owner.json", "workspace/file", "home/files/file"} {
			WriteFile(b, filepath.Join(dir, name), "{}")
		}
	}
	return StartDaemon(b, d.Setting)
}

// BenchmarkStoredChats has 10,000 chats on the disk. The floor has 10.
func BenchmarkStoredChats(b *testing.B) {
	many, few := withStoredChats(b, 10_000), withStoredChats(b, 10)
	b.Run("first command", func(b *testing.B) {
		besideAfter(b, pause, firstOfAChat(many, nil), firstOfAChat(few, nil))
		b.ReportMetric(many.Metric(`langbox_session_starts_total{engine="builtin",spare="true"}`)/float64(b.N), "spares/op")
		b.ReportMetric(memoryOf([]string{fmt.Sprint(many.Process.Process.Pid)}), "MB")
		b.ReportMetric(memoryOf([]string{fmt.Sprint(few.Process.Process.Pid)}), "floor-MB")
	})
	b.Run("start", func(b *testing.B) {
		start := func(d **Daemon) func() {
			return func() {
				*d = StartDaemon(b, (*d).Setting)
				(*d).Prints("true", "", (*d).Chat("group_1"))
			}
		}
		besideEach(b, func() { many.Stop(); few.Stop() }, start(&many), start(&few))
	})
}

func withSkills(b *testing.B, count int) *Daemon {
	d := StartDaemon(b, Setting{Engine: "builtin"})
	for i := range count {
		d.PlantSkill(fmt.Sprint("skill-", i))
	}
	return d
}

// BenchmarkManySkills is a chat's first command with 200 skills. The floor has none.
func BenchmarkManySkills(b *testing.B) {
	many, none := withSkills(b, 200), withSkills(b, 0)
	besideAfter(b, pause, firstOfAChat(many, many.SkillMounts()), firstOfAChat(none, nil))
}

// BenchmarkOneMoreSkill is a command that brings a new skill to a running session. The floor brings none.
func BenchmarkOneMoreSkill(b *testing.B) {
	for _, count := range []int{1, 200} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			d := withSkills(b, count+32)
			all, mounted := d.SkillMounts()["extra_mounts"].([]Fields), count
			run := func() { d.Prints("true", "", d.Chat("person_1"), Fields{"extra_mounts": all[:mounted]}) }
			run()
			beside(b, func() { mounted++; run() }, run)
		})
	}
}
