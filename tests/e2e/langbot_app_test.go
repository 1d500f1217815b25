//go:build linux

package e2e

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"mime/multipart"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"
	"golang.org/x/sys/unix"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

const (
	langBotAddress = "127.0.0.1:5300"
	langBotAPI     = "http://" + langBotAddress + "/api/v1/"
)

// A toolCall is a call that the scripted model makes. In Args, $OUTBOX and $INBOX stand for the paths that LangBot told the model.
type toolCall struct {
	Name string
	Args Fields
}

// A scriptedModel serves OpenAI's chat API. It makes the calls of its script one by one, and records their results.
type scriptedModel struct {
	mu      sync.Mutex
	script  []toolCall // guarded by mu
	results []string   // guarded by mu
}

var attachmentPaths = map[string]*regexp.Regexp{
	"$OUTBOX": regexp.MustCompile(`/workspace/outbox/[0-9a-f-]{32,}`),
	"$INBOX":  regexp.MustCompile(`/workspace/inbox/[\w-]+/[\w.-]+`),
}

func (m *scriptedModel) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Messages []struct {
			Role    string
			Content any
		}
	}
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if last := request.Messages[len(request.Messages)-1]; last.Role == "tool" {
		m.results = append(m.results, fmt.Sprint(last.Content))
	}
	message := Fields{"role": "assistant", "content": "done"}
	if step := len(m.results); step < len(m.script) {
		args, _ := json.Marshal(m.script[step].Args)
		for name, pattern := range attachmentPaths {
			if paths := pattern.FindAllString(fmt.Sprint(request.Messages), -1); paths != nil {
				args = bytes.ReplaceAll(args, []byte(name), []byte(paths[len(paths)-1]))
			}
		}
		function := Fields{"name": m.script[step].Name, "arguments": string(args)}
		message = Fields{"role": "assistant", "tool_calls": []Fields{{"id": fmt.Sprint("call", step), "type": "function", "function": function}}}
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(Fields{"id": "reply", "object": "chat.completion", "choices": []Fields{{"message": message, "finish_reason": "stop"}}})
}

// load sets the next script, and returns the results of the previous one.
func (m *scriptedModel) load(script []toolCall) (results []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	results, m.script, m.results = m.results, script, nil
	return results
}

// A langBot is the whole LangBot application, run by the user alice.
type langBot struct {
	*testing.T
	dir     string
	process *exec.Cmd
	header  http.Header
	model   scriptedModel
	conn    *websocket.Conn // the chat; a new connection would get a new Box session
}

// newLangBot makes LangBot's directory. Its virtual environment sees the checkout's packages, so a hook leaves the checkout unchanged.
func newLangBot(t *testing.T, checkout string) *langBot {
	l := &langBot{T: t, dir: Scratch(t), header: http.Header{}}
	Shell(t, `"$1" -m venv --without-pip "$2/.venv"
		"$1" -c 'import sysconfig; print("import site; site.addsitedir(%r)" % sysconfig.get_path("purelib"))' >"$(echo "$2"/.venv/lib/*/site-packages)/a.pth"
		cp "$3/main.py" "$2"; chown -hR "$4" "$2"`,
		cmp.Or(os.Getenv("LANGBOX_TEST_PYTHON"), checkout+"/.venv/bin/python"), l.dir, checkout, fmt.Sprintf("%d:%d", Alice.UID, Alice.GID))
	return l
}

// hideDockerenv covers /.dockerenv with a dangling link, in the tests' own mount namespace.
// If LangBot sees that file, it expects the containers of its Compose file.
func hideDockerenv(t *testing.T) {
	const marker = "/.dockerenv"
	if !Exists(marker) {
		return
	}
	link := Scratch(t) + "/link"
	expect.NoError(t, os.Symlink("absent", link))
	tree, err := unix.OpenTree(unix.AT_FDCWD, link, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_SYMLINK_NOFOLLOW)
	expect.NoError(t, err)
	defer unix.Close(tree)
	expect.NoError(t, unix.MoveMount(tree, "", unix.AT_FDCWD, marker, unix.MOVE_MOUNT_F_EMPTY_PATH))
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(marker, unix.UMOUNT_NOFOLLOW|unix.MNT_DETACH)) })
}

// start runs LangBot, and sets it up through its web API as a new user does.
func (l *langBot) start(env ...string) {
	l.process = Site{Binary: l.dir + "/.venv/bin/python", Env: append(env,
		"HOME="+l.dir, "LANGBOT_DATA_ROOT="+l.dir+"/data", "PYTHONUNBUFFERED=1", "LITELLM_LOCAL_MODEL_COST_MAP=True",
		"SPACE__DISABLE_TELEMETRY=true", "SPACE__DISABLE_MODELS_SERVICE=true",
	)}.Command(Alice, "main.py")
	log, err := os.Create(l.dir + "/log")
	expect.NoError(l, err)
	defer log.Close()
	l.process.Dir, l.process.Stdout, l.process.Stderr = l.dir, log, log
	l.process.SysProcAttr.Unshareflags, l.process.SysProcAttr.Setpgid = unix.CLONE_NEWNS, true
	expect.NoError(l, l.process.Start())
	l.Cleanup(func() {
		_, _ = syscall.Kill(-l.process.Process.Pid, syscall.SIGKILL), l.process.Wait() // it may have stopped already
		if l.Failed() {
			l.Logf("LangBot's log:\n%s", l.log())
		}
	})
	expect.Eventually(l, "LangBot listens", func() bool {
		conn, err := net.Dial("tcp", langBotAddress)
		return err == nil && conn.Close() == nil
	})
	l.logIn()
	l.openChat(l.addPipeline())
}

func (l *langBot) log() string {
	text, _ := os.ReadFile(l.dir + "/log")
	return string(text)
}

func (l *langBot) logIn() {
	account := Fields{"user": "test@example.test", "password": "a long password"}
	var auth struct{ Token string }
	l.api("POST user/init", account, nil)
	l.api("POST user/auth", account, &auth)
	l.header.Set("Authorization", "Bearer "+auth.Token)
	var bootstrap struct {
		Workspaces []struct{ Workspace struct{ UUID string } }
	}
	l.api("GET workspaces/bootstrap", nil, &bootstrap)
	l.header.Set("X-Workspace-Id", bootstrap.Workspaces[0].Workspace.UUID)
}

// addPipeline returns the UUID of a new pipeline that uses the scripted model.
func (l *langBot) addPipeline() string {
	server := httptest.NewServer(&l.model)
	l.Cleanup(server.Close)
	var provider, model, pipeline struct{ UUID string }
	l.api("POST provider/providers", Fields{"name": "script", "requester": "openai-chat-completions", "base_url": server.URL, "api_keys": []string{"none"}}, &provider)
	l.api("POST provider/models/llm", Fields{"name": "script", "provider_uuid": provider.UUID, "abilities": []string{"func_call"}, "extra_args": Fields{}}, &model)
	l.api("POST pipelines", Fields{"name": "test", "description": ""}, &pipeline)
	var stored struct {
		Pipeline struct {
			Config map[string]map[string]Fields `json:"config"`
		}
	}
	l.api("GET pipelines/"+pipeline.UUID, nil, &stored)
	stored.Pipeline.Config["ai"]["local-agent"]["model"] = Fields{"primary": model.UUID}
	l.api("PUT pipelines/"+pipeline.UUID, stored.Pipeline, nil)
	return pipeline.UUID
}

func (l *langBot) openChat(pipeline string) {
	conn, _, err := websocket.Dial(l.Context(), langBotAPI+"pipelines/"+pipeline+"/ws/connect?session_type=person", nil) //nolint:bodyclose // the library does
	expect.NoError(l, err)
	l.conn = conn
	l.Cleanup(func() { _ = conn.CloseNow() })
	token := strings.TrimPrefix(l.header.Get("Authorization"), "Bearer ")
	expect.NoError(l, wsjson.Write(l.Context(), conn, Fields{"type": "authenticate", "token": token, "workspace_uuid": l.header.Get("X-Workspace-Id")}))
}

// api calls a route such as "GET skills", decodes the reply's data into result, and returns that data.
func (l *langBot) api(route string, body, result any) string {
	l.Helper()
	return l.request(route, "application/json", bytes.NewReader(JSONOf(l, body)), result)
}

// upload posts a file, as the web UI's forms do.
func (l *langBot) upload(path, name string, content []byte, result any, sourcePaths ...string) string {
	l.Helper()
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	file, _ := form.CreateFormFile("file", name) // writes to a buffer cannot fail
	_, _ = file.Write(content)
	for _, source := range sourcePaths {
		_ = form.WriteField("source_paths", source)
	}
	_ = form.Close()
	return l.request("POST "+path, form.FormDataContentType(), &body, result)
}

func (l *langBot) request(route, contentType string, body io.Reader, result any) string {
	l.Helper()
	method, path, _ := strings.Cut(route, " ")
	request, err := http.NewRequestWithContext(l.Context(), method, langBotAPI+path, body)
	expect.NoError(l, err)
	request.Header, request.Close = l.header.Clone(), true
	request.Header.Set("Content-Type", contentType)
	response, err := http.DefaultClient.Do(request)
	expect.NoError(l, err)
	defer response.Body.Close()
	var reply struct {
		Msg  string
		Data json.RawMessage
	}
	if err := json.NewDecoder(response.Body).Decode(&reply); err != nil || reply.Msg != "ok" {
		l.Fatalf("%s: %s: %s (%v)", route, response.Status, reply.Msg, err)
	}
	if result != nil {
		expect.NoError(l, json.Unmarshal(reply.Data, result))
	}
	return string(reply.Data)
}

// A messagePart is text or an attachment in a chat message.
type messagePart struct {
	Type   string `json:"type"`
	Text   string `json:"text,omitempty"`
	Name   string `json:"name,omitempty"`
	Path   string `json:"path,omitempty"`
	Base64 string `json:"base64,omitempty"`
}

// chat sends one message, to which the model answers with the given calls. It returns their results and LangBot's last reply.
func (l *langBot) chat(calls []toolCall, attachments ...messagePart) (results []string, reply []messagePart) {
	l.Helper()
	ctx, cancel := context.WithTimeout(l.Context(), expect.Timeout)
	defer cancel()
	l.model.load(calls)
	message := append(slices.Clip(attachments), messagePart{Type: "Plain", Text: "Please do the next job."})
	expect.NoError(l, wsjson.Write(ctx, l.conn, Fields{"type": "message", "stream": false, "message": message}))
	for !slices.Contains(reply, messagePart{Type: "Plain", Text: "done"}) {
		var event struct {
			Data struct {
				Chain []messagePart `json:"message_chain"`
			}
		}
		if err := wsjson.Read(ctx, l.conn, &event); err != nil {
			l.Fatalf("%v; the last message was %+v", err, reply)
		}
		reply = event.Data.Chain
	}
	return l.model.load(nil), reply
}

// use has the model call one tool, and returns the result as the model gets it.
func (l *langBot) use(tool string, args Fields) string {
	l.Helper()
	results, _ := l.chat([]toolCall{{tool, args}})
	return results[0]
}
