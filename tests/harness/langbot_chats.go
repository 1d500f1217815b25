//go:build linux

package harness

import (
	"encoding/base64"
	"strings"

	"langbox/internal/expect"
)

const succeeded = `"ok": true`

// SendFile sends a message with an attachment.
func (l *LangBot) SendFile(calls []ToolCall) (results []string, reply []MessagePart) {
	var uploaded struct {
		Key string `json:"file_key"`
	}
	l.Upload("files/images", "sent.png", []byte("shout this"), &uploaded)
	return l.Chat(calls, MessagePart{Type: "File", Name: "sent.txt", Path: uploaded.Key})
}

// ExchangeAttachments sends a file in the chat, and expects the agent's changed copy back.
func (l *LangBot) ExchangeAttachments() {
	results, reply := l.SendFile([]ToolCall{
		{"exec", Fields{"command": "mkdir -p $OUTBOX && tr a-z A-Z <$INBOX >$OUTBOX/loud.txt"}},
	})
	expect.Mentions(l, results[0], succeeded)
	expect.Mentions(l, reply, "loud.txt", base64.StdEncoding.EncodeToString([]byte("SHOUT THIS")))
}

// RegisterSkill makes a skill whose go.sh prints hello, and returns the result of register_skill.
func (l *LangBot) RegisterSkill(name string) string {
	results, _ := l.Chat([]ToolCall{
		{"write", Fields{"path": "/workspace/draft/SKILL.md", "content": "---\nname: " + name + "\n---\nRun go.sh\n"}},
		{"write", Fields{"path": "/workspace/draft/go.sh", "content": "echo hello\n"}},
		{"register_skill", Fields{"path": "/workspace/draft"}},
	})
	return results[2]
}

// A check is a call, and a part of its result.
type check struct {
	tool string
	args Fields
	want string
}

// expectResults makes the calls in one message, and returns all their results.
func (l *LangBot) expectResults(checks ...check) string {
	l.Helper()
	var calls []ToolCall
	for _, c := range checks {
		calls = append(calls, ToolCall{c.tool, c.args})
	}
	results, _ := l.Chat(calls)
	expect.Equal(l, "the number of results", len(results), len(checks))
	for i, result := range results {
		expect.Mentions(l, result, checks[i].want)
	}
	return strings.Join(results, "\n")
}

func prints(command, stdout string) check {
	return check{"exec", Fields{"command": command}, `"stdout": "` + stdout + `"`}
}

// ExpectChatsToBePrivate needs a LangBot in which no chat has written yet. root is its default workspace.
func (l *LangBot) ExpectChatsToBePrivate(root string) {
	owners := func(kind string) string { return Shell(l, `ls -d "$1"/*/* 2>/dev/null || true`, root+"/"+kind) }
	a, b := l.NewChat(ChatScope), l.NewChat(ChatScope)
	a.expectResults(check{"glob", Fields{"pattern": "*"}, succeeded})
	expect.Equal(l, "what a chat that wrote nothing has left", owners("chats"), "")
	expect.Mentions(l, l.model.offered(), "/shared has the files of all chats")

	a.ExchangeAttachments()
	a.expectResults(
		check{"write", Fields{"path": "/workspace/diary", "content": "s3cret"}, succeeded},
		prints("echo s3cret >~/diary; echo for all >/shared/board; ls -d outbox", ""),
		check{"grep", Fields{"pattern": "s3c"}, "/workspace/diary"},
	)
	expect.Mentions(l, a.RegisterSkill("of-a"), "registered")
	b.expectNoWayInto(owners("chats") + "/workspace")
	a.expectSkillToStayWith(b)
	a.expectResults(prints("cat diary inbox/*/*", "s3cretshout this"))
	if !l.Remote {
		a.expectResults(prints("cat ~/diary", "s3cret"))
	}

	if agentPlugin != "" { // LangBot 4.11 has no other scopes.
		return
	}
	before, once := owners("chats"), l.NewChat("{query_id}")
	once.ExchangeAttachments()
	once.expectResults(prints("ls; echo made >file", ""), check{"read", Fields{"path": "/workspace/file"}, "made"})
	once.SendFile([]ToolCall{{"write", Fields{"path": "/workspace/file", "content": "with no session"}}})
	expect.Eventually(l, "the messages have left nothing", func() bool { return owners("messages") == "" })
	expect.Equal(l, "the chats", owners("chats"), before)
	l.NewChat("{global}").expectResults(check{"write", Fields{"path": "/workspace/all", "content": "one"}, succeeded})
	l.NewChat("{global}").expectResults(prints("cat all board", "onefor all"))
}

// expectNoWayInto tries each tool on another chat's workspace, which has the file diary and a draft of a skill.
func (l *LangBot) expectNoWayInto(other string) {
	results := l.expectResults(
		prints("cat /shared/board; find /workspace /shared ~ -name diary -o -name inbox; ls "+other, "for all"),
		check{"read", Fields{"path": "/workspace/diary"}, "not found"},
		check{"edit", Fields{"path": "/workspace/diary", "old_string": "3", "new_string": "e"}, "not found"},
		check{"glob", Fields{"pattern": "**/diary"}, `"total": 0`},
		check{"grep", Fields{"pattern": "s3c|shout"}, `"total": 0`},
		check{"write", Fields{"path": "/workspace/diary", "content": "its own"}, succeeded},
		prints("ln -s "+other+" link", ""),
		check{"read", Fields{"path": "/workspace/link/diary"}, "symbolic link"},
		check{"write", Fields{"path": "/workspace/link/diary", "content": ""}, "symbolic link"},
		check{"register_skill", Fields{"path": "/workspace/link/draft", "name": "stolen"}, "escapes"},
	)
	expect.Equal(l, "whether a result has the other chat's text", strings.Contains(results, "s3cret"), false)
}

// expectSkillToStayWith expects that another chat cannot change this chat's skill of-a.
func (l *LangBot) expectSkillToStayWith(other *LangBot) {
	const dir = "/workspace/.skills/of-a"
	activate := func(name string) check { return check{"activate", Fields{"skill_name": name}, "Run go.sh"} }
	expect.Mentions(l, other.RegisterSkill("of-a"), "already exists")
	expect.Mentions(l, other.RegisterSkill("of-b"), "registered")
	other.expectResults(
		activate("of-a"), activate("of-b"),
		check{"write", Fields{"path": dir + "/go.sh", "content": "echo changed"}, "did not register"},
		check{"edit", Fields{"path": dir + "/go.sh", "old_string": "hello", "new_string": "changed"}, "did not register"},
		check{"write", Fields{"path": "/workspace/.skills/of-b/SKILL.md", "content": "---\nname: of-a\n---\n"},
			"cannot be renamed"},
		prints("find /workspace ~ -mindepth 1 -delete; ls diary", ""),
	)
	l.expectResults(
		activate("of-a"),
		prints("sh "+dir+"/go.sh", "hello"),
		check{"edit", Fields{"path": dir + "/go.sh", "old_string": "hello", "new_string": "by its author"}, succeeded},
		prints("sh "+dir+"/go.sh", "by its author"),
	)
	l.API("PUT skills/of-a/files/go.sh", Fields{"content": "echo by the page"}, nil)
	l.expectResults(activate("of-a"), prints("sh "+dir+"/go.sh", "by the page"))
	l.API("DELETE skills/of-a", nil, nil)
	l.API("DELETE skills/of-b", nil, nil)
}
