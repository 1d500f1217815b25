package rpc

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"langbox/internal/expect"
	"langbox/internal/loose"
	"langbox/rpc/wire"
	"langbox/runtime/files/artifacts"
)

func TestEachRefusedCommandIsRecordedOnce(t *testing.T) {
	f := newFixture(t, "i")
	const exec, start = `{"session_id": "s", "cmd": "ls -l"`, `{"session_id": "s", "spec": {"command": "cat"}}`
	var want []string
	refused := func(scope *wire.Context, action, data, record string) {
		t.Helper()
		expect.Mentions(t, f.client.Call(t.Context(), action, scope, json.RawMessage(data), nil), "Error")
		if record != "" {
			want = append(want, record)
		}
	}
	refused(testScope, "box_exec", exec+`, "network": "maybe"}`, "session=s program=ls")
	refused(testScope, "box_start_managed_process", start, "process=default program=cat")
	refused(nil, "box_exec", exec+"}", "")

	newer := &wire.Context{Instance: "i", Workspace: "w", Generation: 2}
	expect.NoError(t, f.client.Call(t.Context(), "box_get_sessions", newer, object{}, nil))
	for _, scope := range []*wire.Context{testScope, newer} { // by the fence, and then by managed mode
		refused(scope, "box_exec", exec+"}", "session=s program=ls")
		refused(scope, "box_start_managed_process", start, "process=default program=cat")
		refused(scope, "box_create_session", exec+"}", "")
		f.must("box_init", `{"admission": {"required": true}}`)
	}

	text, err := os.ReadFile(f.dir + "/audit")
	expect.NoError(t, err)
	records := strings.Split(strings.TrimSpace(string(text)), "\n")
	if len(records) != len(want) {
		t.Fatalf("want %d records, got:\n%s", len(want), text)
	}
	for i, record := range records {
		expect.Mentions(t, record, "workspace=w", want[i], "ended=refused")
	}
	var metrics strings.Builder
	f.runtime.WriteMetrics(&metrics)
	expect.Mentions(t, metrics.String(), `langbox_refusals_total{reason="forbidden"} 3`, `langbox_refusals_total{reason="not_ready"} 3`)
}

func TestAnIOErrorIsNotTheCallersFault(t *testing.T) {
	c := call{connection: &connection{}, Request: &wire.Request{}}
	defer c.uploads.dropAll()
	expect.Equal(t, "a failed read", exception(c.send(t.Context(), "k", iotest.ErrReader(syscall.EIO), 2)), "BoxError")
	expect.Equal(t, "a file that shrank", exception(c.send(t.Context(), "k", strings.NewReader("x"), 2)), "BoxValidationError")
	for name, create := range map[string]func() (*os.File, error){
		"no descriptors": func() (*os.File, error) { return nil, syscall.EMFILE },
		"a failed write": func() (*os.File, error) { return os.Open(os.DevNull) },
	} {
		err := c.uploads.add(chunk{amount: 1, data: []byte("x"), limit: 1}, create)
		expect.Equal(t, name, []any{err != nil, exception(err)}, []any{true, "BoxError"})
	}
}

func TestAnUploadsRefusalNamesTheLimitInForce(t *testing.T) {
	f := newFixture(t, "i")
	c := call{connection: &connection{Server: f.Server}, Request: &wire.Request{Context: testScope}}
	defer c.uploads.dropAll()
	in := &chunkRequest{Key: "ft1_" + strings.Repeat("0", 64), Base64: new("AA=="), Index: new(loose.Int(0)), Amount: 2}
	_, err := c.fileChunk(t.Context(), in)
	expect.NoError(t, err)
	c.uploads.byKey[c.uploadKey(in.Key)].size, *in.Index = artifacts.MaxArchiveBytes, 1
	_, err = c.fileChunk(t.Context(), in)
	expect.Mentions(t, err, fmt.Sprint(artifacts.MaxArchiveBytes), "an artifact's zip")
}

func TestAFieldOfALaterLangBotIsRefusedIfItAsksForSomething(t *testing.T) {
	f := newFixture(t, "i")
	try := func(action, field, value string) string {
		data := fmt.Sprintf(`{"session_id": "s", "cmd": "ls", %q: %s}`, field, value)
		return fmt.Sprint(f.client.Call(t.Context(), action, testScope, json.RawMessage(data), nil))
	}
	for _, action := range []string{"box_exec", "box_create_session"} {
		for _, field := range []string{"local_mounts", "workspace_mode"} {
			for _, value := range []string{`[{"name": "a"}]`, `{"a": "/a"}`, `"private"`} {
				expect.Mentions(t, try(action, field, value), "BoxValidationError", field)
			}
			for _, value := range []string{"null", `""`, "[ ]", "{}"} {
				expect.Equal(t, field+": "+value, try(action, field, value), try(action, "unknown", value))
			}
		}
	}
}
