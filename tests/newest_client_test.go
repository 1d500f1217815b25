//go:build linux

package tests

import (
	"archive/zip"
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/rpc/wire"
)

// A newest is a client that speaks as the newest LangBot does.
type newest struct {
	*daemon
	chunk int

	mu       sync.Mutex
	received map[string][]byte // guarded by mu; by file key
	lastSeq  json.RawMessage   // guarded by mu; of the latest box_exec
}

// startNewest returns a client that has not sent box_init yet.
func startNewest(t testing.TB, s setting, stdio bool) *newest {
	n := &newest{received: map[string][]byte{}, chunk: 16 << 10}
	var transport wire.Transport
	if stdio {
		n.daemon, transport = launchOnStdio(t, s)
	} else {
		n.daemon = launchDaemon(t, s)
		transport = wire.WebSocket(n.dial("/rpc/ws", http.Header{}))
	}
	n.peer = &wire.Peer{Transport: seqRecorder{transport, n}, Handle: n.takeChunk, Describe: error.Error, Log: slog.New(slog.DiscardHandler)}
	go func() { _ = n.peer.Serve(context.Background()) }()
	return n
}

func launchOnStdio(t testing.TB, s setting) (*daemon, wire.Transport) {
	s.env = append(slices.Clip(s.env), "LANGBOT_BOX_TRUSTED_INSTANCE_UUID="+instance)
	s.prepare(t)
	d := &daemon{TB: t, setting: s, process: s.command("box", "-s", "--ws-control-port", "0")}
	d.workspace = filepath.Join(s.dir, "box/default/tenants", scope.Namespace())
	log, err := os.Create(s.dir + "/log")
	expect.NoError(t, err)
	defer log.Close()
	d.process.Stderr = log
	in, err := d.process.StdinPipe()
	expect.NoError(t, err)
	out, err := d.process.StdoutPipe()
	expect.NoError(t, err)
	expect.NoError(t, d.process.Start())
	t.Cleanup(d.stop)
	return d, wire.Stdio(out, in)
}

// A seqRecorder records the seq_id of each exec, which a cancellation must name.
type seqRecorder struct {
	wire.Transport
	n *newest
}

func (t seqRecorder) Write(ctx context.Context, message []byte) error {
	var request struct {
		Seq    json.RawMessage `json:"seq_id"`
		Action string          `json:"action"`
	}
	if json.Unmarshal(message, &request) == nil && request.Action == "box_exec" {
		t.n.mu.Lock()
		t.n.lastSeq = request.Seq
		t.n.mu.Unlock()
	}
	return t.Transport.Write(ctx, message)
}

func (n *newest) takeChunk(_ context.Context, r *wire.Request) (any, error) {
	var chunk struct {
		Key   string `json:"file_key"`
		Data  []byte `json:"chunk_base64"`
		Index int    `json:"chunk_index"`
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	err := json.Unmarshal(r.Data, &chunk)
	if err != nil || r.Action != "__file_chunk" || r.Context == nil || r.Context.Workspace != "w" || chunk.Data == nil || chunk.Index*n.chunk != len(n.received[chunk.Key]) {
		return nil, fmt.Errorf("unexpected request %.200s", r.Data)
	}
	n.received[chunk.Key] = append(n.received[chunk.Key], chunk.Data...)
	return fields{}, nil
}

func (n *newest) init(mode string, more ...fields) (reply fields) {
	n.Helper()
	config := fields{"enabled": true, "backend": n.backend(), "file_transfer_mode": mode, "file_chunk_256k": true, "local": fields{"host_root": n.dir + "/box"}}
	for _, m := range more {
		maps.Copy(config, m)
	}
	n.must("box_init", config, &reply)
	n.chunk = 256 << 10
	return reply
}

// later returns the fields that the newest client adds to a spec.
func later(more ...fields) fields {
	spec := fields{"host_path": nil, "idle_ttl_sec": nil, "workspace_max_sessions": nil, "e2b_config": nil, "expected_session_generation": nil}
	for _, m := range more {
		maps.Copy(spec, m)
	}
	return spec
}

func digestOf(content []byte) string { return fmt.Sprintf("%x", sha256.Sum256(content)) }

func newKey() string { return "ft1_" + digestOf([]byte(rand.Text())) }

func (n *newest) send(content []byte) (key string) {
	n.Helper()
	key, amount := newKey(), max(1, (len(content)+n.chunk-1)/n.chunk)
	for i := range amount {
		chunk := append([]byte{}, content[i*n.chunk:min(len(content), (i+1)*n.chunk)]...)
		n.must("__file_chunk", fields{"file_key": key, "chunk_base64": chunk, "chunk_index": i, "chunk_amount": amount}, nil)
	}
	return key
}

func (n *newest) upload(path string, content []byte, more ...fields) error {
	n.Helper()
	request := fields{"session_id": "s", "path": path, "file_key": n.send(content), "size": len(content), "sha256": digestOf(content)}
	for _, m := range more {
		maps.Copy(request, m)
	}
	defer n.must("box_delete_file_transfer", fields{"file_key": request["file_key"]}, nil)
	return n.call("box_upload_file", request, nil)
}

func (n *newest) download(path string, more ...fields) ([]byte, error) {
	n.Helper()
	key := newKey()
	request := fields{"session_id": "s", "path": path, "file_key": key}
	for _, m := range more {
		maps.Copy(request, m)
	}
	var receipt fields
	if err := n.call("box_download_file", request, &receipt); err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	content, arrived := n.received[key]
	expect.Equal(n, "whether a chunk came", arrived, true)
	expect.Equal(n, "the receipt", receipt, fields{"file_key": key, "path": path, "size": float64(len(content)), "sha256": digestOf(content)})
	return content, nil
}

// An artifact is a skill with one script.
type artifact struct {
	digest            box.Digest
	script            string
	manifest, archive []byte
}

func newArtifact(tb testing.TB, says string) artifact {
	a := artifact{script: "#!/bin/sh\necho " + says + "\n"}
	var archive bytes.Buffer
	writer := zip.NewWriter(&archive)
	file, err := writer.Create("bin/run")
	expect.NoError(tb, err)
	_, _ = io.WriteString(file, a.script)
	expect.NoError(tb, writer.Close())
	a.manifest, err = json.Marshal(fields{"algorithm": "sha256-tree-v1", "total_bytes": len(a.script), "files": []fields{
		{"path": "bin/run", "size": len(a.script), "sha256": digestOf([]byte(a.script)), "executable": true},
	}})
	expect.NoError(tb, err)
	a.digest, a.archive = box.Digest("sha256:"+digestOf(a.manifest)), archive.Bytes()
	return a
}

func (a artifact) mount() fields {
	return fields{"artifact_mounts": []fields{{"content_digest": a.digest}}}
}

func (a artifact) run() string { return a.digest.MountPath() + "/bin/run" }

func (n *newest) prepare(a artifact, key any) (ready bool, err error) {
	var reply fields
	err = n.call("box_prepare_artifact", fields{"file_key": key, "descriptor": fields{
		"content_digest": a.digest, "manifest": json.RawMessage(a.manifest), "archive_size": len(a.archive), "archive_sha256": digestOf(a.archive),
	}}, &reply)
	if err == nil {
		expect.Equal(n, "the artifact's names", []any{reply["content_digest"], reply["mount_path"]}, []any{string(a.digest), a.digest.MountPath()})
	}
	return reply["ready"] == true, err
}

func (n *newest) session(more ...fields) (session fields) {
	n.Helper()
	n.must("box_create_session", n.spec(later(more...)), &session)
	return session
}

// unzip lists "name mode content" for each file.
func unzip(tb testing.TB, archive []byte) (files []string) {
	reader, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
	expect.NoError(tb, err)
	for _, file := range reader.File {
		content, err := file.Open()
		expect.NoError(tb, err)
		text, err := io.ReadAll(content)
		expect.NoError(tb, err)
		expect.Equal(tb, "how it is packed", file.Method, zip.Store)
		files = append(files, fmt.Sprintf("%s %o %s", file.Name, file.Mode(), text))
	}
	return files
}
