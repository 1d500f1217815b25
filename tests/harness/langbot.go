//go:build linux

package harness

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"mime/multipart"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"

	"langbox/internal/expect"
)

const (
	LangBotAddress = "127.0.0.1:5300"
	langBotAPI     = "http://" + LangBotAddress + "/api/v1/"

	ChatScope = "{launcher_type}_{launcher_id}" // LangBot's default
)

// A ToolCall is a call that the scripted model makes.
// In Args, $OUTBOX and $INBOX stand for the paths that LangBot told the model.
type ToolCall struct {
	Name string
	Args Fields
}

// A scriptedModel serves OpenAI's chat API. It makes the calls of its script one by one, and records their results.
type scriptedModel struct {
	mu      sync.Mutex
	script  []ToolCall // guarded by mu
	results []string   // guarded by mu
	tools   string     // guarded by mu; the tools of the last request
}

var (
	inboxPath  = regexp.MustCompile(`/workspace/inbox/([\w-]+)/[\w.-]+`)
	outboxPath = regexp.MustCompile(`/workspace/outbox/[\w-]+`)
)

// fillPaths uses the last paths that the model was told. LangBot 4.11 names no outbox, so the inbox stands for it.
func fillPaths(args, messages string) string {
	inboxes, outboxes := inboxPath.FindAllStringSubmatch(messages, -1), outboxPath.FindAllString(messages, -1)
	if inboxes == nil {
		return args
	}
	inbox := inboxes[len(inboxes)-1]
	if agentPlugin != "" {
		outboxes = []string{"/workspace/outbox/" + inbox[1]}
	}
	return strings.NewReplacer("$INBOX", inbox[0], "$OUTBOX", outboxes[len(outboxes)-1]).Replace(args)
}

func (m *scriptedModel) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Stream   bool
		Tools    json.RawMessage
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
	m.tools = string(request.Tools)
	if last := request.Messages[len(request.Messages)-1]; last.Role == "tool" {
		m.results = append(m.results, fmt.Sprint(last.Content))
	}
	message := Fields{"role": "assistant", "content": "done"}
	if step := len(m.results); step < len(m.script) {
		args, _ := json.Marshal(m.script[step].Args)
		function := Fields{"name": m.script[step].Name, "arguments": fillPaths(string(args), fmt.Sprint(request.Messages))}
		call := Fields{"index": 0, "id": "call" + rand.Text(), "type": "function", "function": function}
		message = Fields{"role": "assistant", "tool_calls": []Fields{call}}
	}

	kind, key, format := "application/json", "message", "%s"
	if request.Stream {
		kind, key, format = "text/event-stream", "delta", "data: %s\n\ndata: [DONE]\n\n"
	}
	reply := AsJSON(Fields{"id": "reply", "choices": []Fields{{"index": 0, key: message, "finish_reason": "stop"}}})
	w.Header().Set("Content-Type", kind)
	fmt.Fprintf(w, format, reply)
}

func (m *scriptedModel) offered() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.tools
}

// load sets the next script, and returns the results of the previous one.
func (m *scriptedModel) load(script []ToolCall) (results []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	results, m.script, m.results = m.results, script, nil
	return results
}

// A LangBot is a user of the whole LangBot application, with one open chat.
type LangBot struct {
	*testing.T
	Remote bool // HOME then ends with the sandbox, which each new skill replaces

	header    http.Header
	model     *scriptedModel
	modelUUID string
	conn      *websocket.Conn // the chat; a new connection would get a new Box session
}

// agentPlugin is the checkout of the plugin langbot-local-agent. LangBot 4.11 has no agent of its own.
var agentPlugin = os.Getenv("LANGBOX_TEST_AGENT")

// SetUpLangBot does as a user does, through the web API. LangBot must be able to reach modelHost.
func SetUpLangBot(t *testing.T, modelHost string) *LangBot {
	l := &LangBot{T: t, header: http.Header{}, model: new(scriptedModel)}
	l.logIn()
	l.addModel(modelHost)
	if agentPlugin != "" {
		l.installAgent()
	}
	return l.NewChat(ChatScope)
}

func (l *LangBot) logIn() {
	account := Fields{"user": "test@example.test", "password": "a long password"}
	var auth struct{ Token string }
	if strings.Contains(l.API("GET user/init", nil, nil), `"initialized":false`) {
		l.API("POST user/init", account, nil)
	}
	l.API("POST user/auth", account, &auth)
	l.header.Set("Authorization", "Bearer "+auth.Token)
	var bootstrap struct {
		Workspaces []struct{ Workspace struct{ UUID string } }
	}
	l.API("GET workspaces/bootstrap", nil, &bootstrap)
	l.header.Set("X-Workspace-Id", bootstrap.Workspaces[0].Workspace.UUID)
}

func (l *LangBot) addModel(host string) {
	listener, err := net.Listen("tcp", host+":0")
	expect.NoError(l, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: l.model}}
	server.Start()
	l.Cleanup(server.Close)
	var provider, model struct{ UUID string }
	l.API("POST provider/providers", Fields{
		"name": "script", "requester": "openai-chat-completions", "base_url": server.URL, "api_keys": []string{"none"},
	}, &provider)
	l.API("POST provider/models/llm", Fields{
		"name": "script", "provider_uuid": provider.UUID, "abilities": []string{"func_call"}, "extra_args": Fields{},
	}, &model)
	l.modelUUID = model.UUID
}

const agentRunner = "plugin:langbot-team/LocalAgent/default"

// installAgent empties the plugin's requirements, because there is no package index.
func (l *LangBot) installAgent() {
	dir := Scratch(l)
	Shell(l, `cp -r "$1" "$2/agent"; cd "$2/agent"; : >requirements.txt; python3 -m zipfile -c ../agent.zip *`,
		agentPlugin, dir)
	packed, err := os.ReadFile(dir + "/agent.zip")
	expect.NoError(l, err)
	l.Upload("plugins/install/local", "agent.lbpkg", packed, nil)
	expect.Eventually(l, "LangBot has the agent", func() bool {
		time.Sleep(time.Second) // LangBot logs each request
		return strings.Contains(l.API("GET pipelines/_/metadata", nil, nil), agentRunner)
	})
}

// NewChat opens a chat in a new pipeline. scope is the template of its session id, which LangBot 4.11 ignores.
func (l *LangBot) NewChat(scope string) *LangBot {
	var pipeline struct{ UUID string }
	l.API("POST pipelines", Fields{"name": rand.Text(), "description": ""}, &pipeline)
	var stored struct {
		Pipeline struct {
			Config map[string]map[string]Fields `json:"config"`
		}
	}
	l.API("GET pipelines/"+pipeline.UUID, nil, &stored)
	ai, model := stored.Pipeline.Config["ai"], Fields{"primary": l.modelUUID}
	if agentPlugin != "" {
		// By default, this agent shortens long results.
		config := Fields{"model": model, "max-tool-result-chars": 1 << 20, "context-window-tokens": 1 << 21}
		ai["runner"]["id"], ai["runner_config"] = agentRunner, Fields{agentRunner: config}
	} else {
		ai["local-agent"]["model"], ai["local-agent"]["box-session-id-template"] = model, scope
	}
	l.API("PUT pipelines/"+pipeline.UUID, stored.Pipeline, nil)

	url := langBotAPI + "pipelines/" + pipeline.UUID + "/ws/connect?session_type=person"
	conn, _, err := websocket.Dial(l.Context(), url, nil) //nolint:bodyclose // the library does
	expect.NoError(l, err)
	l.Cleanup(func() { _ = conn.CloseNow() })
	expect.NoError(l, wsjson.Write(l.Context(), conn, Fields{
		"type": "authenticate", "token": strings.TrimPrefix(l.header.Get("Authorization"), "Bearer "),
		"workspace_uuid": l.header.Get("X-Workspace-Id"),
	}))
	chat := *l
	chat.conn = conn
	return &chat
}

// API calls a route such as "GET skills", decodes the reply's data into result, and returns that data.
func (l *LangBot) API(route string, body, result any) string {
	l.Helper()
	return l.request(route, "application/json", bytes.NewReader(JSONOf(l, body)), result)
}

// Upload posts a file, as the web UI's forms do.
func (l *LangBot) Upload(path, name string, content []byte, result any, sourcePaths ...string) string {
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

func (l *LangBot) request(route, contentType string, body io.Reader, result any) string {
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

// A MessagePart is text or an attachment in a chat message.
type MessagePart struct {
	Type   string `json:"type"`
	Text   string `json:"text,omitempty"`
	Name   string `json:"name,omitempty"`
	Path   string `json:"path,omitempty"`
	Base64 string `json:"base64,omitempty"`
}

// Chat sends one message, to which the model answers with the given calls.
// It returns their results and LangBot's last reply.
func (l *LangBot) Chat(calls []ToolCall, attachments ...MessagePart) (results []string, reply []MessagePart) {
	l.Helper()
	ctx, cancel := context.WithTimeout(l.Context(), 3*expect.Timeout) // LangBot is slow in a VM.
	defer cancel()
	l.model.load(calls)
	message := append(slices.Clip(attachments), MessagePart{Type: "Plain", Text: "Please do the next job."})
	expect.NoError(l, wsjson.Write(ctx, l.conn, Fields{"type": "message", "stream": false, "message": message}))
	for !slices.Contains(reply, MessagePart{Type: "Plain", Text: "done"}) {
		var event struct {
			Data struct {
				Chain []MessagePart `json:"message_chain"`
			}
		}
		if err := wsjson.Read(ctx, l.conn, &event); err != nil {
			l.Fatalf("%v; the last message was %+v", err, reply)
		}
		reply = event.Data.Chain
	}
	return l.model.load(nil), reply
}

// Use has the model call one tool, and returns the result as the model gets it.
func (l *LangBot) Use(tool string, args Fields) string {
	l.Helper()
	results, _ := l.Chat([]ToolCall{{tool, args}})
	return results[0]
}
